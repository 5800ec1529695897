import json

KEYS = {"step", "loss", "tokens", "seconds", "lr", "grad_norm", "targets"}


def steps_of(result):
    code, output, errors = result
    assert code == 0, errors
    steps = [json.loads(line) for line in output.splitlines()]
    assert all(step.keys() - {"eval_loss"} == KEYS for step in steps)
    return steps


def losses(result):
    return {step["step"]: step["loss"] for step in steps_of(result)}
