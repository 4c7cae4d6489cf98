"""Solutions to lesson 1. Each replaces the function of its name in the lesson."""


def sigmoid_backward(dy, x):
    y = x.sigmoid()
    return dy * y * (1 - y)


def divide_backward(dy, a, b):
    return dy / b, -dy * a / b**2


def used_twice_backward(dy, x):
    return dy * x.sin() + dy * x * x.cos()  # from the product, and through the sine
