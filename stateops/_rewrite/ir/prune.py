"""Dropping the nodes, operands and results that an edit has left unused."""

from stateops._rewrite.ir.graph import CONTROL_FLOW, Journal, Node, Value


def prune(journal: Journal) -> None:
    """Looks at each value that is new or has lost a user, and at nothing else."""
    while journal.released:
        value = journal.released.pop()
        if not value.graph.output.alive:
            continue
        if value.users:
            journal.changed.append(value)  # a rule may have been waiting for a reader to go
        if value.node is None:
            _prune_input(value)
        elif value.node.alive and not value.users:
            _prune_result(value.node, value)


def _prune_result(node: Node, value: Value) -> None:
    if not node.has_effects and not any(x.users for x in node.results):
        node.graph.remove(node)
    elif node.name in CONTROL_FLOW and value in node.results:
        index = node.results.index(value)
        if index < node.carries:
            _prune_carry(node, index)
            return
        del node.results[index]
        for body in node.bodies:
            body.output.pop(index)


def _prune_input(value: Value) -> None:
    graph, node = value.graph, value.graph.parent
    if node is None or not graph.is_open or value.constant is not None:
        return
    if len(value.users) > 1 or value not in graph.inputs:
        return
    position = graph.inputs.index(value)
    if node.consts <= position < node.consts + node.carries:
        _prune_carry(node, position - node.consts)
        return
    picks_branch = node.name == "cond" and position == 0
    if not picks_branch and not any(body.inputs[position].users for body in node.bodies):
        _remove_operand(node, position)


def _prune_carry(loop: Node, index: int) -> None:
    """Drops a carry that nothing reads, inside the loop or after it."""
    position, body = loop.consts + index, loop.bodies[-1]
    uses = sum(sum(x.inputs[position].users.values()) for x in loop.bodies)
    if body.output.operands[index] is body.inputs[position]:
        uses -= 1
    if uses or loop.results[index].users:
        return
    body.output.pop(index)
    del loop.results[index]
    loop.carries -= 1
    _remove_operand(loop, position)


def _remove_operand(node: Node, position: int) -> None:
    node.pop(position)
    for body in node.bodies:
        del body.inputs[position]
    if position < node.consts:
        node.consts -= 1
