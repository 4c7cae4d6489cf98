"""Solutions to lesson 0. Each replaces the function of its name in the lesson."""

# ruff: noqa: F821 (the lesson defines Value)

import math


def mul(a, b):
    return Value(a.data * b.data, (a, b), lambda dy: (dy * b.data, dy * a.data))


def tanh(x):
    y = math.tanh(x.data)
    return Value(y, (x,), lambda dy: (dy * (1 - y * y),))


def users_first(loss):
    found, frontier = {loss}, [loss]
    while frontier:
        for source in frontier.pop().inputs:
            if source not in found:
                found.add(source)
                frontier.append(source)
    return sorted(found, key=lambda value: -value.number)


def backward(loss):
    loss.grad = 1.0
    for value in users_first(loss):
        if value.inputs:
            for source, gradient in zip(value.inputs, value.rule(value.grad), strict=True):
                source.grad += gradient


def descend(weights, rate):
    for w in weights:
        w.data -= rate * w.grad
        w.grad = 0.0
