"""Speculative decoding with a token tree, on a toy model with random weights.

A cheap drafter guesses several continuations at once. The model scores the whole tree in one step,
and the cache keeps only the path that the model agrees with, so the text is that of plain decoding.
"""

import numpy as np
from numpy.typing import NDArray

import pagedkv

VOCABULARY, LAYERS, HEADS, HEAD_DIM = 32, 2, 4, 16
WIDTH = HEADS * HEAD_DIM


class ToyModel:
    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        self.embed = rng.standard_normal((VOCABULARY, WIDTH), np.float32)
        self.qkv = rng.standard_normal((LAYERS, WIDTH, 3 * WIDTH), np.float32) / WIDTH**0.5
        self.unembed = rng.standard_normal((WIDTH, VOCABULARY), np.float32)
        # With `rope`, the cache gives each token of a tree the position of its depth.
        layer = pagedkv.Layer(
            query_heads=HEADS,
            kv_heads=HEADS,
            head_dim=HEAD_DIM,
            format="float32",
            rope=pagedkv.Rope(),
        )
        self.cache = pagedkv.Cache([layer] * LAYERS, memory="64MiB")

    def predict(self, step: pagedkv.Step, tokens: list[int]) -> list[int]:
        """The likeliest token after each of the step's tokens."""
        x: NDArray[np.float32] = self.embed[tokens]
        for layer, weights in enumerate(self.qkv):
            q, k, v = (x @ weights).reshape(-1, 3, HEADS, HEAD_DIM).swapaxes(0, 1)
            x = x + step.attend(layer, q, k, v).reshape(-1, WIDTH)
        return [int(token) for token in (x @ self.unembed).argmax(axis=1)]

    def draft(self, root: int, depth: int = 3, branches: int = 2) -> tuple[list[int], list[int]]:
        """Guesses a tree without attention. Returns its tokens, and the index of each parent."""
        tokens, parents = [root], [-1]
        for node in range(sum(branches**level for level in range(depth))):
            for guess in np.argsort(-self.embed[tokens[node]] @ self.unembed)[:branches]:
                tokens.append(int(guess))
                parents.append(node)
        return tokens, parents


def decode_plainly(prompt: list[int], length: int) -> list[int]:
    model, text = ToyModel(), list(prompt)
    sequence = model.cache.sequence()
    while len(text) < length:
        new = text[len(sequence) :]
        with model.cache.step({sequence: new}) as step:
            text.append(model.predict(step, new)[-1])
    return text


def decode_with_trees(prompt: list[int], length: int) -> tuple[list[int], int]:
    """The text, and the number of steps that it took."""
    model, text = ToyModel(), list(prompt)
    sequence = model.cache.sequence()
    with model.cache.step({sequence: prompt}) as step:
        text.append(model.predict(step, prompt)[-1])
    steps = 1
    while len(text) < length:
        tokens, parents = model.draft(text[-1])
        child = {edge: node for node, edge in enumerate(zip(parents, tokens, strict=True))}
        with model.cache.step({sequence: tokens}, parents={sequence: parents}) as step:
            best = model.predict(step, tokens)
            # Follow the tree from its root for as long as it has the token that the model chose.
            path = [0]
            while (edge := (path[-1], best[path[-1]])) in child:
                path.append(child[edge])
            step.commit(accept={sequence: path})
        text += [best[node] for node in path]
        steps += 1
    return text[:length], steps


def main() -> None:
    prompt, new = [3, 14, 15, 9, 26, 5], 100
    text, steps = decode_with_trees(prompt, len(prompt) + new)
    if text != decode_plainly(prompt, len(prompt) + new):
        raise SystemExit("the trees changed the text")
    print(*text)
    print(f"{new} tokens in {steps} steps, the same as from plain decoding")


if __name__ == "__main__":
    main()
