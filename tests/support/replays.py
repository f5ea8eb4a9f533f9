"""What autograd's graph shows of replayed layers."""


def replayed_nodes(y):
    waiting, seen = [y.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
    return sum("Replayed" in node.name() for node in seen)
