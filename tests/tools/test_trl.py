"""TRL's GRPOTrainer, which generates in training mode between its steps."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from pagedkv.transformers import enable

PROMPT, SAMPLES, NEW = 30, 4, 8


def train(folder, prompts, output, *, paged, lora):
    """Returns each step's completions, the tokens of each pass, and the weights."""
    completions = []

    def reward(completion_ids, **_):
        completions.append(completion_ids)
        return [float(sum(ids) % 7) for ids in completion_ids]

    model = AutoModelForCausalLM.from_pretrained(folder)
    if paged:
        enable(model, memory="64MiB")
    torch.manual_seed(0)
    trainer = GRPOTrainer(
        model,
        reward_funcs=reward,
        args=GRPOConfig(
            output_dir=output,
            max_steps=2,
            per_device_train_batch_size=SAMPLES,
            num_generations=SAMPLES,
            max_completion_length=NEW,
            learning_rate=0.02,  # Large, so that a prefix from before a step would show.
            use_cpu=True,
            bf16=False,
            report_to=[],
            save_strategy="no",
        ),
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        processing_class=AutoTokenizer.from_pretrained(folder),
        peft_config=LoraConfig(target_modules=["q_proj", "v_proj"]) if lora else None,
    )
    passes = []
    model.model.norm.register_forward_pre_hook(lambda _, x: passes.append(x[0][..., 0].numel()))
    trainer.train()
    return completions, passes, model.state_dict()


@pytest.mark.filterwarnings("error:pagedkv")
@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
def test_two_steps_have_stocks_completions_and_compute_each_prompt_once(
    lora, model_folder, words, tmp_path
):
    prompts = [words(PROMPT, 0)] * 2
    ours, theirs = (
        train(model_folder, prompts, tmp_path, paged=paged, lora=lora) for paged in (True, False)
    )
    assert len(ours[0]) == 2 and ours[0] == theirs[0]
    torch.testing.assert_close(ours[2], theirs[2])
    assert theirs[1].count(SAMPLES * PROMPT) == ours[1].count(PROMPT) == 2
    assert SAMPLES * PROMPT not in ours[1]
