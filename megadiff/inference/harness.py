"""A model for lm-evaluation-harness. Run this module as you would run `lm_eval`."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model

from megadiff.config.sampling import Sampling
from megadiff.diffusion.bound import DEFAULT_STEPS
from megadiff.diffusion.sampling import DEFAULT_NEW_TOKENS, context_limit
from megadiff.inference.model import LanguageModel, load
from megadiff.inference.scoring import DEFAULT_REPEATS


@register_model("megadiff")
class HarnessModel(LM):
    """`bound_steps` and `repeats` set the bound; the other `options` are those of `Sampling`."""

    def __init__(
        self,
        pretrained: str | LanguageModel,
        device: str | None = None,
        dtype: str | None = None,
        bound_steps: int = DEFAULT_STEPS,
        repeats: int = DEFAULT_REPEATS,
        seed: int = 0,
        batch_size: object = None,  # The harness passes these two. Batches size themselves.
        max_batch_size: object = None,
        **options: Any,
    ) -> None:
        super().__init__()
        device = device if torch.cuda.is_available() else None  # The harness's default is cuda:0.
        self.model = load(pretrained, device, dtype) if isinstance(pretrained, str) else pretrained
        self.bound, self.seed, self.options = (bound_steps, repeats, seed), seed, options
        self.encode, self.seq_len = (
            self.model.tokenizer.encode,
            self.model.architecture.model.seq_len,
        )

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        pairs = [self._pair(*request.args) for request in requests]
        scores = self.model.scorer.likelihoods(pairs, *self.bound)
        greedy = replace(Sampling(**self.options), temperature=0.0, stop_at_eot=False)
        # The answers to one question share one greedy continuation.
        longest: dict[tuple[int, ...], int] = defaultdict(lambda: 1)
        for context, answer in pairs:
            fitting = min(len(answer), self.seq_len - len(context))
            longest[tuple(context)] = max(longest[tuple(context)], fitting)
        found = self._complete([(context, n, greedy) for context, n in longest.items()])
        continuations = dict(zip(longest, found, strict=True))
        return [
            (-score.nll, continuations[tuple(context)][: len(answer)] == answer)
            for score, (context, answer) in zip(scores, pairs, strict=True)
        ]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        pairs = [(list[int](), self.encode(request.args[0])) for request in requests]
        return [-score.nll for score in self.model.scorer.likelihoods(pairs, *self.bound)]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        jobs, limit = [], context_limit(self.model.architecture)
        for context, asked in (request.args for request in requests):
            ids, new = self.encode(context), asked.get("max_gen_toks", DEFAULT_NEW_TOKENS)
            if limit:
                new = min(new, max(limit - len(ids), limit // 2))
                ids = ids[max(len(ids) + new - limit, 0) :]
            options = {name: asked[name] for name in ("temperature", "top_p") if name in asked}
            if asked.get("do_sample") is False:
                options["temperature"] = 0.0
            jobs.append((tuple(ids), new, Sampling(**options | self.options)))
        texts = []
        for request, job, ids in zip(requests, jobs, self._complete(jobs), strict=True):
            text, until = self.model.spell(job[0], ids), request.args[1].get("until") or []
            stops = [self.model.tokenizer.eot, *([until] if isinstance(until, str) else until)]
            texts.append(
                text[: min([text.find(s) for s in stops if s and s in text], default=None)]
            )
        return texts

    def _pair(self, context: str, answer: str) -> tuple[list[int], list[int]]:
        """A space belongs to the word after it, and a context too long loses its beginning."""
        before = self.encode(context.rstrip(" "))
        whole = self.encode(context + answer)
        if whole[: len(before)] == before:
            after = whole[len(before) :]
        else:
            before, after = self.encode(context), self.encode(answer)
        return before[max(len(before) + max(len(after), 1) - self.seq_len, 0) :], after

    def _complete(self, jobs: list[tuple[tuple[int, ...], int, Sampling]]) -> list[list[int]]:
        """Each (prompt, new tokens, sampling), batched with its like."""
        alike, results = defaultdict(list), dict[int, list[int]]()
        for index, (_, new, sampling) in enumerate(jobs):
            alike[new, sampling].append(index)
        for (new, sampling), indices in alike.items():
            prompts = [jobs[index][0] for index in indices]
            rows = self.model.decoder.complete(prompts, new, sampling, self.seed)
            results.update(zip(indices, rows, strict=True))
        return [results[index] for index in range(len(jobs))]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
