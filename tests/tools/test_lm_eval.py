"""lm-evaluation-harness, from its command line, on a multiple-choice task of our own."""

import json
import subprocess
import sys

import pytest
import yaml
from launcher import LAUNCHER, counts

CONTEXT, CHOICES, ENDING = 368, 32, 9


@pytest.fixture
def evaluate(model_folder, words, tmp_path):
    """Runs lm_eval behind some words of a command, and returns log-likelihoods and stderr."""
    choices = [f"w{i + 1} {words(ENDING - 1, i)}" for i in range(CHOICES)]
    (tmp_path / "data.json").write_text(json.dumps({"text": words(CONTEXT, 0), "choices": choices}))
    task = {
        "task": "endings",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "data.json")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "endings.yaml").write_text(yaml.safe_dump(task))

    def run(name, start, batch_size):
        command = [sys.executable, *start, "--model", "hf", "--device", "cpu"]
        command += ["--model_args", f"pretrained={model_folder}", "--batch_size", str(batch_size)]
        command += ["--include_path", tmp_path, "--tasks", "endings"]
        command += ["--log_samples", "--output_path", tmp_path / name]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        (samples,) = (tmp_path / name).rglob("samples_*.jsonl")
        responses = json.loads(samples.read_text())["filtered_resps"]
        return [float(likelihood) for likelihood, _ in responses], done.stderr

    return run


def test_log_likelihoods_equal_stocks_for_a_tenth_of_the_tokens(evaluate):
    expected, _ = evaluate("stock", ["-m", "lm_eval"], 1)
    assert len(set(expected)) == CHOICES
    for batch_size in (1, 8):
        actual, log = evaluate(f"ours{batch_size}", [*LAUNCHER, "lm_eval"], batch_size)
        assert actual == pytest.approx(expected, abs=1e-3)
        computed, reused = counts(log)
        assert computed + reused == CHOICES * (CONTEXT + ENDING - 1)
        assert computed == CONTEXT + CHOICES * (ENDING - 1) < (computed + reused) / 10
