"""What is timed. A source is a shape of synthetic.py, followed by the conversions that make it another format."""

from dataclasses import dataclass

GB = 10**9
TP4_PP2 = "--to megatron --tp 4 --pp 2"


@dataclass(frozen=True)
class Case:
    """`job` is the options of `convert`, or a whole command with {source} in it."""

    title: str
    source: tuple[str, ...]
    job: str
    peer: str = ""
    size: int = 4 * GB
    on_disk: bool = False
    cold: bool = False


OPT, LLAMA, MPT = ("opt-4gb",), ("llama",), ("mpt",)
SMOLLM2 = ("hf://HuggingFaceTB/SmolLM2-135M-Instruct",)
RANKS, DIST, CEREBRAS = (*LLAMA, TP4_PP2), (*LLAMA, "--to megatron-dist"), (*MPT, "--to cerebras-2.2")
GROUPS = {
    "moves": [
        Case("OPT, hf to megatron TP4 x PP2", OPT, TP4_PP2, "to_ranks 4 2"),
        Case("OPT, hf to megatron-legacy TP4 x PP2", OPT, "--to megatron-legacy --tp 4 --pp 2", "to_ranks 4 2"),
        Case("OPT, hf to flash-attn", OPT, "--to flash-attn", "to_flash"),
        Case("Llama, hf to hf", LLAMA, "--to hf", "with_transformers"),
        Case("Llama, hf to megatron TP4 x PP2", LLAMA, TP4_PP2, "to_ranks 4 2"),
        Case("Llama, hf to megatron TP16", LLAMA, "--to megatron --tp 16", "to_ranks 16 1"),
        Case("Llama, hf to megatron-dist", LLAMA, "--to megatron-dist", "to_dcp"),
        Case("Llama, megatron to hf", RANKS, "--to hf", "from_ranks"),
        Case("Llama, TP4 x PP2 to TP2", RANKS, "--to megatron --tp 2 --pp 1"),
        Case("Llama, megatron-dist to hf", DIST, "--to hf", "from_dcp"),
        Case(
            "Llama with Adam's state, to TP1 x PP2",
            (*LLAMA, "train"),
            "--to megatron-dist --tp 1 --pp 2",
            size=GB * 4 // 7,
        ),
        Case("MPT, hf to cerebras-2.2", MPT, "--to cerebras-2.2", "to_hdf5"),
        Case("100,000 experts' tensors, to EP8", ("experts",), "--to megatron --ep 8"),
    ],
    "work": [
        Case("Llama, cast to fp16, TP4 x PP2", LLAMA, f"{TP4_PP2} --dtype fp16", "to_ranks 4 2 float16"),
        Case("FP8 to bf16", ("fp8",), "--to hf --dtype bf16", "dequantise"),
        Case("GPT-2, transposed, TP4 x PP2", ("gpt2",), TP4_PP2, "to_ranks 4 2"),
        Case("MPT, LZ4 tiles to hf", (*CEREBRAS, "compress"), "--to hf", "from_hdf5"),
    ],
    "sizes": [
        Case("SmolLM2-135M, TP3 x PP2", SMOLLM2, "--to megatron --tp 3 --pp 2", "to_ranks 3 2"),
        Case("Llama, 0.1 GB, TP4 x PP2", LLAMA, TP4_PP2, "to_ranks 4 2", GB // 10),
        Case("Llama, 0.4 GB, TP4 x PP2", LLAMA, TP4_PP2, "to_ranks 4 2", GB * 4 // 10),
        Case("One tensor, hf to hf", ("one-tensor",), "--to hf", size=2 * GB),
        Case("Llama, TP4 x PP2, --memory 64MiB", LLAMA, f"{TP4_PP2} --memory 64MiB"),
        Case("Llama, TP4 x PP2, cold cache, to disk", LLAMA, TP4_PP2, on_disk=True, cold=True),
    ],
    "reading": [
        Case("verify, Llama TP4 x PP2", RANKS, "verify {source}"),
        Case("diff, Llama TP4 x PP2 against hf", RANKS, "diff {source} {origin}"),
        Case("plan, OPT-175B to TP8 x PP12", ("opt-175b",), "plan {source} --to megatron --tp 8 --pp 12"),
        Case("plan, Kimi K2 to megatron-dist", ("kimi-k2",), "plan {source} --to megatron-dist --dtype bf16"),
    ],
    "large": [Case("Llama, larger than memory, disk to disk", LLAMA, TP4_PP2, size=26 * GB, on_disk=True, cold=True)],
    "gpu": [
        Case(f"{title}, on the {device}", source, f"{job} --device {device}")
        for title, source, job in (
            ("Reshard", LLAMA, TP4_PP2),
            ("Cast", LLAMA, f"{TP4_PP2} --dtype fp16"),
            ("FP8 to bf16", ("fp8",), "--to hf --dtype bf16"),
        )
        for device in ("cpu", "cuda")
    ],
}
INTERFACES = {
    "Threads": ("engine", "off"),
    "Ray, with its start-up": ("engine", "local"),
    "As on network storage": ("network", 0),
    "As on network storage, 5 ms added": ("network", 0.005),
}
