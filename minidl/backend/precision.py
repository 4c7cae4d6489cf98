"""Whether float32 convolutions on the GPU may round their operands to TF32. `minidl.cuda` has the switch."""

allow_tf32 = True
