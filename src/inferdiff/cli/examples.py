"""The examples that ``--help`` shows for each command. The first of each stands in the main help too."""

EXAMPLES = {
    "check": (
        "check HuggingFaceTB/SmolLM2-135M-Instruct --minutes 1",
        "check ./my-model --dtype bfloat16 --prompts requests.jsonl",
        "check ./my-model --suite quantization --quantize q4_k_m --quantize fp8",
        "check ./my-model --engine vllm",
        "check -- llama-server -m my-model.gguf -fa on -ctk q8_0",
        "check --against engine --budget kl=0.01 -- vllm serve ./my-model --kv-cache-dtype fp8",
    ),
    "compare": (
        "compare ./my-model my-model-Q4_K_M.gguf --budget kl=0.1",
        "compare ./my-model http://localhost:8000 --dtype bfloat16",
        "compare ./my-model rollouts.jsonl",
    ),
    "sweep": ("sweep jamba t5", "sweep --workers 8"),
    "bisect": ("bisect reports/latest --good 5.17.0", "bisect reports/latest --test --python ../env"),
    "report": ("report reports/latest --markdown summary.md", "report shard-1 shard-2 --out reports/merged"),
    "nightly": ("nightly --model ./my-model", "nightly --device cpu --seed 834618569"),
    "record": (
        "record ./my-model http://localhost:8000 --to answers.jsonl",
        "record http://localhost:8000 --to before.jsonl",
    ),
    "doctor": ("doctor", "doctor --device cuda --json host.json"),
    "worker": ("worker llamacpp",),
}
