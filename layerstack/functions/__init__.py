"""`torch.autograd.Function` under the stack. Begin with NOTE [A call goes down the stack]."""
