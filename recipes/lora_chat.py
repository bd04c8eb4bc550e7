"""LoRA on a small chat model, with no network. Give it conversations in JSON Lines: --data chats.jsonl"""

from sftlib import default_config, run_recipe

config = default_config()
config.model.model = "HuggingFaceTB/SmolLM2-135M-Instruct"
config.model.offline = True
config.lora.lora_r = 16
config.steps.global_batch_size = 8

if __name__ == "__main__":
    raise SystemExit(run_recipe(config))
