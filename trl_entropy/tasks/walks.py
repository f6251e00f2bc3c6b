"""Offline path-finding tasks for a tiny model that is pretrained on a graph's edges, but not on reaching goals.

A prompt is a goal and a start node. A completion is a list of nodes, and is correct if it follows edges to the goal.
"""

import copy
import functools
import random
from typing import Any

import torch
from datasets import Dataset, DatasetDict

from .task import Policy, Task
from .tiny import build_tiny_policy

# For each node, its successors and their transition probabilities in the pretraining walks.
Graph = list[dict[int, float]]

GOAL_COUNT = 12
TEST_SIZE = 80
PRETRAINING_BATCHES = 400
PRETRAINING_BATCH_SIZE = 64
SETTINGS: dict[str, Any] = {
    "learning_rate": 1e-3,
    "lr_scheduler_type": "linear",
    "max_steps": 1000,
    "per_device_train_batch_size": 64,
    "num_generations": 8,
    "num_generations_eval": 16,
    "bf16": False,
}


def build_route_task(graph_seed: int = 0) -> Task:
    """Build a task on 40 nodes with three random edges each (from `graph_seed`) and five hops.

    Initial entropy is about 1.1 nats.
    """
    return _build_walk_task(_generate_random_graph(graph_seed, (1 / 3, 1 / 3, 1 / 3)), max_hops=5, seed=graph_seed)


def build_habit_task(graph_seed: int = 0) -> Task:
    """Build `build_route_task(graph_seed)` with one edge of each node taken 87% of the time in pretraining.

    Initial entropy is about 0.5 nats.
    """
    graph = _generate_random_graph(graph_seed, (0.87, 0.065, 0.065))
    return _build_walk_task(graph, max_hops=5, seed=graph_seed, max_steps=400)


def build_maze_task(graph_seed: int = 0) -> Task:
    """Build a task on a random 7 by 7 maze (from `graph_seed`), with completions of 16 moves."""
    return _build_walk_task(_generate_maze(graph_seed), max_hops=16, seed=graph_seed, max_steps=300)


def _generate_maze(seed: int, size: int = 7, extra_edge_count: int = 12) -> Graph:
    """Return a random spanning tree of a `size` by `size` grid, plus `extra_edge_count` edges for alternative paths."""
    walls = [(cell, cell + 1) for cell in range(size * size) if (cell + 1) % size]
    walls += [(cell, cell + size) for cell in range(size * (size - 1))]
    random.Random(seed).shuffle(walls)
    component_ids = list(range(size * size))
    edges = []
    for first_cell, second_cell in walls:
        merged_id, target_id = component_ids[first_cell], component_ids[second_cell]
        if merged_id != target_id:
            component_ids = [target_id if component_id == merged_id else component_id for component_id in component_ids]
            edges.append((first_cell, second_cell))
    edges += [wall for wall in walls if wall not in edges][:extra_edge_count]
    adjacency_lists = [[sum(pair) - cell for pair in edges if cell in pair] for cell in range(size * size)]
    return [dict.fromkeys(neighbors, 1 / len(neighbors)) for neighbors in adjacency_lists]


def _generate_random_graph(seed: int, probabilities: tuple[float, float, float], node_count: int = 40) -> Graph:
    """Return a ring of `node_count` nodes with two more random edges each, weighted by `probabilities`."""
    rng = random.Random(seed)
    graph = []
    for node in range(node_count):
        next_node = (node + 1) % node_count
        candidates = [other for other in range(node_count) if other not in (node, next_node)]
        neighbors = [next_node, *rng.sample(candidates, 2)]
        rng.shuffle(neighbors)
        graph.append(dict(zip(neighbors, probabilities, strict=True)))
    return graph


def _build_walk_task(graph: Graph, max_hops: int, seed: int, **settings: Any) -> Task:
    """Build the task of reaching a goal in `graph` within `max_hops`. `settings` override `SETTINGS`."""
    rng = random.Random(seed)
    goals = rng.sample(range(len(graph)), GOAL_COUNT)
    rows = [
        {"prompt": f"to{goal} {start}", "goal": goal, "start": start}
        for goal in goals
        for start in range(len(graph))
        if start != goal and goal in _find_reachable_nodes(graph, start, max_hops)
    ]
    rng.shuffle(rows)
    dataset = DatasetDict(train=Dataset.from_list(rows[TEST_SIZE:]), test=Dataset.from_list(rows[:TEST_SIZE]))

    def reaches_goal(completion_ids: list[list[int]], start: list[int], goal: list[int], **_: Any) -> list[float]:
        return [float(_is_valid_walk(graph, *case)) for case in zip(completion_ids, start, goal, strict=True)]

    get_pretrained_policy = functools.cache(lambda: _pretrain_policy(graph, goals, max_hops, seed))
    settings = SETTINGS | {"max_completion_length": max_hops} | settings
    return Task(lambda: copy.deepcopy(get_pretrained_policy()), dataset, reaches_goal, settings)


def _find_reachable_nodes(graph: Graph, start: int, max_hops: int) -> set[int]:
    nodes = {start}
    for _ in range(max_hops):
        nodes |= {neighbor for node in nodes for neighbor in graph[node]}
    return nodes


def _is_valid_walk(graph: Graph, walk: list[int], start: int, goal: int) -> bool:
    """Return whether the token ids `walk` follow edges of `graph` from `start` to `goal`, ignoring later tokens."""
    current_node = start
    for node in walk:
        if node not in graph[current_node]:
            return False
        if node == goal:
            return True
        current_node = node
    return False


def _pretrain_policy(graph: Graph, goals: list[int], max_hops: int, seed: int) -> Policy:
    """Pretrain a tiny policy, in a few seconds, on random walks in `graph` that each follow an unrelated goal token."""
    node_count = len(graph)
    probabilities = torch.tensor([[edges.get(neighbor, 0.0) for neighbor in range(node_count)] for edges in graph])
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        model, tokenizer = build_tiny_policy([*map(str, range(node_count)), *(f"to{goal}" for goal in goals)])
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
        for _ in range(PRETRAINING_BATCHES):
            goal_tokens = node_count + torch.randint(GOAL_COUNT, (PRETRAINING_BATCH_SIZE,))
            columns = [goal_tokens, torch.randint(node_count, (PRETRAINING_BATCH_SIZE,))]
            for _ in range(max_hops):
                columns.append(torch.multinomial(probabilities[columns[-1]], 1)[:, 0])
            walks = torch.stack(columns, dim=1)
            logits = model(walks[:, :-1]).logits[:, 1:]
            torch.nn.functional.cross_entropy(logits.flatten(0, 1), walks[:, 2:].flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model, tokenizer
