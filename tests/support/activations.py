"""The eltwise algorithms in torch's arithmetic, as an oracle for their values and gradients."""


def in_torch(torch, x, name, alpha=None, beta=None):
    """One that is not in the table is torch's function of the same name."""
    functions = torch.nn.functional
    formulas = {
        "clip": lambda x: x.clamp(alpha, beta),
        "clip_v2": lambda x: x.clamp(alpha, beta),
        "elu": lambda x: functions.elu(x, alpha),
        "gelu_erf": functions.gelu,
        "gelu_tanh": lambda x: functions.gelu(x, approximate="tanh"),
        "hardsigmoid": lambda x: (alpha * x + beta).clamp(0, 1),
        "hardswish": lambda x: x * (alpha * x + beta).clamp(0, 1),
        "linear": lambda x: alpha * x + beta,
        "logistic": torch.sigmoid,
        "pow": lambda x: alpha * x**beta,
        "relu": lambda x: functions.leaky_relu(x, alpha),
        "soft_relu": lambda x: functions.softplus(alpha * x, threshold=100) / alpha,
        "swish": lambda x: x * torch.sigmoid(alpha * x),
    }
    return (formulas.get(name) or getattr(torch, name, None) or getattr(functions, name))(x)
