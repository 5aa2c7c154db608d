"""Ten functions in plain NumPy, of kinds that people publish. The same code runs on both sides of a race."""

import numpy as np


def black_scholes(price, strike, years, rate=0.02, volatility=0.3):
    """The prices of European calls and puts."""

    def normal_cdf(d):  # Abramowitz and Stegun's 26.2.17, since NumPy has no erf
        k = 1 / (1 + 0.2316419 * np.abs(d))
        series = k * (0.31938153 + k * (-0.356563782 + k * (1.781477937 + k * (-1.821255978 + k * 1.330274429))))
        tail = np.exp(-0.5 * d * d) / np.sqrt(2 * np.pi) * series
        return np.where(d > 0, 1 - tail, tail)

    spread = volatility * np.sqrt(years)
    d1 = (np.log(price / strike) + (rate + 0.5 * volatility**2) * years) / spread
    n1, n2 = normal_cdf(d1), normal_cdf(d1 - spread)
    discounted = strike * np.exp(-rate * years)
    return price * n1 - discounted * n2, discounted * (1 - n2) - price * (1 - n1)


def pairwise_distance(x, y):
    return np.sqrt(((x[:, None, :] - y[None, :, :]) ** 2).sum(-1))


def haversine(lat1, lon1, lat2, lon2):
    """Kilometres along the Earth's surface, from degrees."""
    lat1, lon1, lat2, lon2 = map(np.radians, (lat1, lon1, lat2, lon2))
    a = np.sin((lat2 - lat1) / 2) ** 2 + np.cos(lat1) * np.cos(lat2) * np.sin((lon2 - lon1) / 2) ** 2
    return 6371 * 2 * np.arctan2(np.sqrt(a), np.sqrt(1 - a))


def cross_entropy(logits, labels):
    """The mean loss, and its gradient."""
    n = logits.shape[0]
    shifted = logits - np.max(logits, axis=1, keepdims=True)
    log_probs = shifted - np.log(np.sum(np.exp(shifted), axis=1, keepdims=True))
    loss = -np.sum(log_probs[np.arange(n), labels]) / n
    gradient = np.exp(log_probs)
    gradient[np.arange(n), labels] -= 1
    return loss, gradient / n


def heat_step(u, rate=0.2):
    new = u.copy()
    new[1:-1, 1:-1] += rate * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])
    return new


def gravity(targets, sources, masses, softening=0.1):
    """The acceleration of each target, in an n-body simulation."""
    offsets = sources[None, :, :] - targets[:, None, :]
    inverse_cubes = (np.sum(offsets**2, axis=2) + softening**2) ** -1.5
    return np.sum(offsets * (masses * inverse_cubes)[:, :, None], axis=1)


def k_means_step(points, centres):
    labels = np.argmin(((points[:, None, :] - centres) ** 2).sum(axis=2), axis=1)
    members = (labels[:, None] == np.arange(len(centres))).astype(points.dtype)
    return labels, members.T @ points / np.maximum(members.sum(axis=0), 1)[:, None]


def box_iou(a, b):
    def area(boxes):
        return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])

    sides = np.clip(np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2]), 0, None)
    overlap = sides[..., 0] * sides[..., 1]
    return overlap / (area(a)[:, None] + area(b) - overlap)


def layer_norm(x, gain, bias, eps=1e-5):
    mean, variance = np.mean(x, axis=-1, keepdims=True), np.var(x, axis=-1, keepdims=True)
    return gain * (x - mean) / np.sqrt(variance + eps) + bias


def rosenbrock_gradient(x):
    middle, before, after = x[1:-1], x[:-2], x[2:]
    gradient = np.zeros_like(x)
    gradient[1:-1] = 200 * (middle - before**2) - 400 * (after - middle**2) * middle - 2 * (1 - middle)
    gradient[0] = -400 * x[0] * (x[1] - x[0] ** 2) - 2 * (1 - x[0])
    gradient[-1] = 200 * (x[-1] - x[-2] ** 2)
    return gradient
