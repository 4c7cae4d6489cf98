"""What beginners pass in the place of a tensor, and what they can do about it."""


def remedy_for(value: object) -> str:
    if value is None:
        return "A .grad is None until backward() has filled it, and so is the result of a forward without `return`."
    if getattr(value, "_fields", None) == ("values", "indices"):
        return "Along a dim, max, min, sort and topk give the pair (values, indices). Take its .values."
    if hasattr(value, "getbands"):
        return "That is a Pillow image. Give the data set transform=transforms.ToTensor()."
    if isinstance(value, tuple) and value and hasattr(value[0], "requires_grad"):
        return "That holds several tensors, such as a recurrent layer's (output, state). Pick one, or stack them."
    return "Wrap it with minidl.tensor(...)."
