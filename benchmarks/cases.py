"""What is timed. A source is a shape of synthetic.py, followed by the steps that make it another format: the options
of a conversion, or a function of foreign.py."""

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
    huge_pages: bool = True
    check: str = ""  # a module that judges the output, and its arguments


OPT, LLAMA, MPT, EXPERTS = ("opt",), ("llama",), ("mpt",), ("experts",)
SMOLLM2 = ("hf://HuggingFaceTB/SmolLM2-135M-Instruct",)
LEGACY = "--to megatron-legacy --tp 4 --pp 2"
RANKS, DIST, CEREBRAS = (*LLAMA, TP4_PP2), (*LLAMA, "--to megatron-dist"), (*MPT, "--to cerebras-2.2")
FOR_BRIDGE = (*LLAMA, "with_tokenizer")
BRIDGE = (*FOR_BRIDGE, "--to megatron-bridge")
GROUPS = {
    "moves": [
        Case("Llama, hf to hf", LLAMA, "--to hf", "with_transformers"),
        Case("Llama, hf to megatron TP1", LLAMA, "--to megatron", "to_ranks"),
        Case("Llama, hf to megatron TP2", LLAMA, "--to megatron --tp 2", "to_ranks 2"),
        Case("Llama, hf to megatron TP4 x PP2", LLAMA, TP4_PP2, "to_ranks 4 2"),
        Case("The same, beside mbridge", LLAMA, TP4_PP2, "with_mbridge 4 2"),
        Case("Llama, hf to megatron TP8", LLAMA, "--to megatron --tp 8", "to_ranks 8"),
        Case("Llama, hf to megatron TP16", LLAMA, "--to megatron --tp 16", "to_ranks 16"),
        Case("Llama, hf to megatron-dist", LLAMA, "--to megatron-dist", "to_dcp"),
        Case("Llama, hf to megatron-bridge", FOR_BRIDGE, "--to megatron-bridge", "with_bridge import_ckpt"),
        Case("Llama, megatron-bridge to hf", BRIDGE, "--to hf", "with_bridge export_ckpt"),
        Case("Llama, megatron to hf", RANKS, "--to hf", "from_ranks"),
        Case("Llama, TP4 x PP2 to TP2", RANKS, "--to megatron --tp 2 --pp 1", "to_fewer_ranks 2"),
        Case("Llama, megatron-dist to hf", DIST, "--to hf", "from_dcp"),
        Case("Llama, .bin to hf", (*LLAMA, "as_bin"), "--to hf", "with_transformers"),
        Case("Llama, DCP to hf", (*LLAMA, "as_dcp"), "--to hf", "from_dcp"),
        Case("MEGA to hf", (*LLAMA, "as_mega"), "--to hf", "from_mega"),
        Case("Llama with Adam, to PP2", (*LLAMA, "trained"), "--to megatron-dist --tp 1 --pp 2", size=GB * 4 // 7),
        Case("OPT, hf to megatron TP4 x PP2", OPT, TP4_PP2, "to_ranks 4 2"),
        Case("OPT, hf to megatron-legacy", OPT, LEGACY, "to_ranks 4 2"),
        Case("OPT, megatron-legacy to hf", (*OPT, LEGACY), "--to hf", "from_ranks"),
        Case("OPT, hf to flash-attn", OPT, "--to flash-attn", "to_flash"),
        *(Case(f"MPT, hf to cerebras-2.{n}", MPT, f"--to cerebras-2.{n}", "to_hdf5") for n in range(3)),
        Case("MPT, cerebras-2.2 to hf", CEREBRAS, "--to hf", "from_hdf5"),
        Case("One tensor, hf to hf", ("one-tensor",), "--to hf"),
    ],
    "many": [
        Case("Experts, hf to hf", EXPERTS, "--to hf"),
        Case("Experts, hf to megatron EP8", EXPERTS, "--to megatron --ep 8", "to_ranks"),
        Case("Experts, hf to megatron-dist", EXPERTS, "--to megatron-dist"),
        Case("Experts, megatron-dist to hf", (*EXPERTS, "--to megatron-dist"), "--to hf"),
    ],
    "work": [
        Case("Llama, cast to fp16, TP4 x PP2", LLAMA, f"{TP4_PP2} --dtype fp16", "to_ranks 4 2 float16"),
        Case("Llama, cast to fp32, TP4 x PP2", LLAMA, f"{TP4_PP2} --dtype fp32", "to_ranks 4 2 float32", 2 * GB),
        Case(
            "Llama in fp32, cast to bf16",
            (*LLAMA, "--to hf --dtype fp32"),
            f"{TP4_PP2} --dtype bf16",
            "to_ranks 4 2 bfloat16",
            2 * GB,
        ),
        Case("OPT, cast to bf16, TP4 x PP2", OPT, f"{TP4_PP2} --dtype bf16", "to_ranks 4 2 bfloat16"),
        Case("FP8 to bf16", ("fp8",), "--to hf --dtype bf16", "dequantise"),
        Case("GPT-2, transposed, TP4 x PP2", ("gpt2",), TP4_PP2, "to_ranks 4 2"),
        Case("The same, beside bare transposing", ("gpt2",), TP4_PP2, "limits.transposing"),
        Case("MPT, LZ4 tiles to hf", (*CEREBRAS, "compressed"), "--to hf", "from_hdf5"),
        Case("The same, beside bare decompression", (*CEREBRAS, "compressed"), "--to hf", "limits.decompressing"),
    ],
    "sizes": [
        Case("SmolLM2-135M, TP3 x PP2", SMOLLM2, "--to megatron --tp 3 --pp 2", "to_ranks 3 2"),
        Case("Llama, 0.1 GB, TP4 x PP2", LLAMA, TP4_PP2, "to_ranks 4 2", GB // 10),
        Case("Llama, TP4 x PP2, --memory 64MiB", LLAMA, f"{TP4_PP2} --memory 64MiB"),
        Case("Llama, hf to hf, no huge pages", LLAMA, "--to hf", huge_pages=False),
        Case("Llama, TP4 x PP2, no huge pages", LLAMA, TP4_PP2, huge_pages=False),
    ],
    "disk": [
        Case("Llama, TP4 x PP2, to disk", LLAMA, TP4_PP2, on_disk=True),
        Case("Llama, TP4 x PP2, cold cache, to disk", LLAMA, TP4_PP2, on_disk=True, cold=True),
    ],
    "reading": [
        Case("verify, Llama TP4 x PP2", RANKS, "verify {source}"),
        Case("diff, Llama TP4 x PP2 against hf", RANKS, "diff {source} {origin}"),
        Case("plan, OPT-175B to TP8 x PP12", ("opt-175b",), "plan {source} --to megatron --tp 8 --pp 12", size=0),
        *(
            Case(
                f"plan, Kimi K2, {n} layers", (f"kimi-k2:{n}",), "plan {source} --to megatron-dist --dtype bf16", size=0
            )
            for n in (16, 31, 61)
        ),
    ],
    "large": [
        Case("Llama, larger than memory", LLAMA, TP4_PP2, size=26 * GB, on_disk=True, cold=True),
        Case(
            "8 layers of OPT-175B, TP8 x PP2",
            ("opt-175b:8",),
            "--to megatron --tp 8 --pp 2",
            on_disk=True,
            cold=True,
            check="opt_175b 8 2",
        ),
    ],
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
    "The same, to opens and writes too": ("uncached_network", 0.005),
}
