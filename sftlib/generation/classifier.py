"""Choose among labels by their exact probability: that of a label's tokens and the stop token, after the prompt.

The prompt is a trunk, and the labels are branches that share their own starts, so one pass scores them all:

    prompt --+-- card --+-- _arrival <eos>
             |          +-- _linking <eos>
             +-- top_up <eos>

Where that tree is much larger than the prompt, it is taken in rounds, the most promising labels first. A label is no
likelier than the part of it that is known, so the search can end once the rest cannot change the result.
"""

import functools
import json
from collections import defaultdict
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sftlib.data.encoding import Encoder
from sftlib.data.example import NumberedSequence, TokenSequence
from sftlib.engine.example_losses import read
from sftlib.engine.loss import Targets, on_device
from sftlib.generation.decoders import Prompt
from sftlib.generation.generator import Generator

Ids = tuple[int, ...]  # a label's, or those of its start, which is a node of the tree
Need = Literal["likeliest", "its probability", "all"]

LEFT_OUT = 5e-5  # the share of the probability that labels may have which a search does not score
ONE_PASS = 2  # a tree of up to so many times the prompt's tokens is scored whole, as rounds would repeat the prompt
GROWTH = 4  # of the labels in a round, from one to the next
SEQUENCES_PER_RANK = 512  # packed at a time


class Question(NamedTuple):
    prompt: Prompt
    labels: tuple[str, ...]
    variables: dict[str, Any] | None = None  # of the row, for the chat template
    guess: str | None = None  # the label to try first


class LabelTree:
    def __init__(self, labels: list[Ids]) -> None:
        self.labels = labels
        self.longest = max(map(len, labels))
        # For each node: the labels that pass through it, and the token that each goes on with.
        self.edges: dict[Ids, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for number, ids in enumerate(labels):
            for depth, token in enumerate(ids):
                self.edges[ids[:depth]][0].append(number)
                self.edges[ids[:depth]][1].append(token)


class Classifier:
    """Every rank makes the same calls, and gets every result."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self._tree = functools.lru_cache(maxsize=256)(self._make_tree)

    def tree(self, question: Question) -> LabelTree:
        ending = ""
        if not self.encoder.template:  # then a reply is tokenized as it joins the prompt's own text
            ending = self.encoder.tokenizer.decode(list(map(int, question.prompt[-4:])))[-1:]
        return self._tree(question.labels, ending, json.dumps(question.variables))

    def _make_tree(self, labels: tuple[str, ...], ending: str, variables: str) -> LabelTree:
        return LabelTree([tuple(self.encoder.reply_ids(label, ending, json.loads(variables))) for label in labels])

    def probabilities(
        self, generator: Generator, questions: dict[int, Question], need: Need
    ) -> dict[int, dict[str, float]]:
        """The labels that were scored, the likeliest first, for each numbered question whose prompt leaves room."""
        searches = {}
        for number, question in questions.items():
            tree = self.tree(question)
            if len(question.prompt) + tree.longest <= self.encoder.max_length:
                searches[number] = _Search(question, tree, need)
        if not searches:
            return {}
        with generator.wrapper.evaluating(generator.plan):
            going = list(searches.values())
            while going := [search for search in going if search.plan_round()]:
                batch: list[_Search] = []
                for search in going:
                    batch.append(search)
                    is_full = sum(len(own.round) for own in batch) >= SEQUENCES_PER_RANK * generator.ranks.size
                    if is_full or search is going[-1]:
                        _run_rounds(generator, batch)
                        batch = []
        return {number: search.result() for number, search in searches.items()}


class _Search:
    """What is known of one question's labels."""

    def __init__(self, question: Question, tree: LabelTree, need: Need) -> None:
        self.question, self.tree = question, tree
        self.need: Need = "all" if len(tree.edges) <= ONE_PASS * len(question.prompt) else need
        self.bounds = np.zeros(len(tree.labels))  # the log-probability of each label's known tokens
        self.unknown = np.array([len(ids) for ids in tree.labels])  # tokens of each
        self.known: set[Ids] = set()
        self.round: list[int] = []  # the labels to score next
        self._most = 1  # in a round

    def plan_round(self) -> bool:
        """Choose the labels that may still matter, and tell whether there are any."""
        scored, waiting = self.bounds[self.unknown == 0], np.flatnonzero(self.unknown)
        waiting = waiting[np.argsort(-self.bounds[waiting], kind="stable")]
        if self.need == "all":
            self.round = waiting.tolist()
            return bool(self.round)
        labels, guess = self.question.labels, self.question.guess
        if not len(scored):
            waiting = np.array([labels.index(guess) if guess in labels else 0])
        elif self.need == "likeliest":
            waiting = waiting[self.bounds[waiting] > scored.max()]
        else:
            with_the_less_likely = np.logaddexp.accumulate(self.bounds[waiting][::-1])[::-1]
            waiting = waiting[with_the_less_likely > np.logaddexp.reduce(scored) + np.log(LEFT_OUT)]
        self.round, self._most = waiting[: self._most].tolist(), GROWTH * self._most
        return bool(self.round)

    def sequences(self, first: int) -> list[tuple[TokenSequence, list[Ids]]]:
        """The round's labels after the prompt, numbered from `first` on, each with the new nodes among its own."""
        prompt = np.asarray(self.question.prompt, np.int32)
        sequences: list[tuple[TokenSequence, list[Ids]]] = []
        for ids in (self.tree.labels[label] for label in self.round):
            nodes = [ids[:depth] for depth in range(len(ids)) if ids[:depth] not in self.known]
            self.known.update(nodes)
            mask = np.zeros(len(prompt) + len(ids), np.bool_)
            mask[[len(prompt) + len(node) for node in nodes]] = True
            whole = np.concatenate([prompt, np.array(ids, np.int32)])
            sequences.append((NumberedSequence.of(whole, mask, first + len(sequences)), nodes))
        return sequences

    def learn(self, node: Ids, log_probabilities: list[float]) -> None:
        labels, _ = self.tree.edges[node]
        self.bounds[labels] += log_probabilities
        self.unknown[labels] -= 1

    def result(self) -> dict[str, float]:
        scored = np.flatnonzero(self.unknown == 0)
        scored = scored[np.argsort(-self.bounds[scored], kind="stable")]
        shares = np.exp(self.bounds[scored] - np.logaddexp.reduce(self.bounds[scored]))
        return {self.question.labels[label]: share for label, share in zip(scored, shares.tolist(), strict=True)}


def _run_rounds(generator: Generator, searches: list[_Search]) -> None:
    sequences: list[TokenSequence] = []
    targets: list[tuple[_Search, list[Ids]]] = []  # of each sequence
    for search in searches:
        for sequence, nodes in search.sequences(len(sequences)):
            sequences.append(sequence)
            targets.append((search, nodes))
    to_come = [iter(nodes) for _, nodes in targets]  # a sequence's targets come in order, whatever the packing
    own: dict[tuple[int, Ids], list[float]] = {}

    def at_targets(logits: Tensor, chunk: Targets) -> Tensor:
        nodes = [(number, next(to_come[number])) for number in chunk.examples.tolist()]
        tokens = [targets[number][0].tree.edges[node][1] for number, node in nodes]
        if nodes:
            rows = np.repeat(np.arange(len(nodes)), list(map(len, tokens)))
            places = on_device(generator.wrapper, rows), on_device(generator.wrapper, np.concatenate(tokens))
            values = iter(logits.float().log_softmax(-1)[places].tolist())
            own.update({key: [next(values) for _ in following] for key, following in zip(nodes, tokens, strict=True)})
        return logits.new_zeros(len(logits), dtype=torch.float32)

    read(generator.wrapper, generator.ranks, sequences, at_targets)
    found = {key: values for part in generator.ranks.gather(own) for key, values in part.items()}
    for (number, node), values in sorted(found.items()):
        targets[number][0].learn(node, values)
