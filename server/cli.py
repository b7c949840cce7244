"""The command line. Each command imports what it needs, so that `--help` is quick."""

import json
import os
import sys
from typing import Annotated, Any, NoReturn

import typer

from ..engine.config import DEFAULT_MODEL, EngineConfig
from ..kernels.errors import StartupError
from .config import ServerConfig

app = typer.Typer(
    help="An OpenAI-compatible inference server whose replies never depend on its load.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_SERVER = ServerConfig()
_ENGINE = EngineConfig()


def _flag(name: str, panel: str, meaning: str, **more: Any) -> Any:
    return typer.Option(envvar=f"ISOTOKEN_{name}", rich_help_panel=panel, help=meaning, **more)


# The flags that `serve` and `verify` share.
_Device = Annotated[str, _flag("DEVICE", "Model", "auto, cpu, cuda or cuda:N.")]
_MaxNumSeqs = Annotated[int, _flag("MAX_NUM_SEQS", "Capacity", "Sequences that run at once.")]
_MaxNumBatchedTokens = Annotated[
    int | None,
    _flag("MAX_NUM_BATCHED_TOKENS", "Capacity", "In a step: 8192 on a GPU, 512 on the CPU."),
]
_GpuMemoryUtilization = Annotated[
    float, _flag("GPU_MEMORY_UTILIZATION", "Capacity", "The most of a GPU's memory to use.")
]
_KvCacheTokens = Annotated[
    int | None, _flag("KV_CACHE_TOKENS", "Capacity", "The cache's size; from memory by default.")
]
_EnforceEager = Annotated[bool, _flag("ENFORCE_EAGER", "Capacity", "Use no CUDA graphs.")]
_TensorParallelSize = Annotated[
    int, _flag("TENSOR_PARALLEL_SIZE", "Capacity", "Ranks that share the model, a GPU each.")
]
_Threads = Annotated[
    int | None, _flag("THREADS", "Capacity", "For the CPU's kernels; one a core by default.")
]


@app.command()
def serve(
    model: Annotated[
        str, typer.Argument(envvar="ISOTOKEN_MODEL", help="A name on the Hub, or a folder.")
    ] = DEFAULT_MODEL,
    host: Annotated[str, _flag("HOST", "Server", "The address to listen on.")] = _SERVER.host,
    port: Annotated[
        int, _flag("PORT", "Server", "0 takes any free port.", min=0, max=65535)
    ] = _SERVER.port,
    api_key: Annotated[
        str | None, _flag("API_KEY", "Server", "Required on all routes but /health and /metrics.")
    ] = None,
    served_model_name: Annotated[
        str | None, _flag("SERVED_MODEL_NAME", "Server", "The model's name in the API.")
    ] = None,
    max_queued_requests: Annotated[
        int, _flag("MAX_QUEUED_REQUESTS", "Server", "Choices that may wait; then a 429.", min=0)
    ] = _SERVER.max_queued_requests,
    drain_seconds: Annotated[
        float, _flag("DRAIN_SECONDS", "Server", "Time to finish after SIGTERM.", min=0, max=86400)
    ] = _SERVER.drain_seconds,
    record: Annotated[
        str | None,
        _flag("RECORD", "Server", "Append each request and its reply, for verify.", metavar="FILE"),
    ] = None,
    seed: Annotated[
        int | None,
        _flag("SEED", "Server", "For requests that bring none.", min=-(2**63), max=2**64 - 1),
    ] = None,
    device: _Device = _ENGINE.device,
    dtype: Annotated[
        str, _flag("DTYPE", "Model", "auto (the checkpoint's), bfloat16, float16 or float32.")
    ] = _ENGINE.dtype,
    revision: Annotated[
        str | None, _flag("REVISION", "Model", "A branch, tag or commit on the Hub.")
    ] = None,
    max_model_len: Annotated[
        int | None, _flag("MAX_MODEL_LEN", "Model", "Prompt and reply; the model's by default.")
    ] = None,
    chat_template: Annotated[
        str | None, _flag("CHAT_TEMPLATE", "Model", "A Jinja file, or the template itself.")
    ] = None,
    tokenizer: Annotated[
        str | None, _flag("TOKENIZER", "Model", "A name or folder, in place of the model's own.")
    ] = None,
    tool_call_parser: Annotated[
        str,
        _flag("TOOL_CALL_PARSER", "Model", "The format of tool calls; auto reads the template."),
    ] = _ENGINE.tool_call_parser,
    reasoning_parser: Annotated[
        str | None,
        _flag("REASONING_PARSER", "Model", "auto or a name: always split out reasoning."),
    ] = None,
    load_format: Annotated[
        str, _flag("LOAD_FORMAT", "Model", "auto, or dummy for random weights from the config.")
    ] = _ENGINE.load_format,
    deterministic: Annotated[
        bool, _flag("DETERMINISTIC", "Mode", "Off: torch's own products, and no promise.")
    ] = _ENGINE.deterministic,
    portable: Annotated[
        bool, _flag("PORTABLE", "Mode", "The same bits on every CPU and GPU. Slower on a GPU.")
    ] = _ENGINE.portable,
    max_num_seqs: _MaxNumSeqs = _ENGINE.max_num_seqs,
    max_num_batched_tokens: _MaxNumBatchedTokens = None,
    gpu_memory_utilization: _GpuMemoryUtilization = _ENGINE.gpu_memory_utilization,
    kv_cache_tokens: _KvCacheTokens = None,
    enable_prefix_caching: Annotated[
        bool, _flag("ENABLE_PREFIX_CACHING", "Capacity", "Share cached prefixes between requests.")
    ] = _ENGINE.enable_prefix_caching,
    enforce_eager: _EnforceEager = _ENGINE.enforce_eager,
    threads: _Threads = None,
    tensor_parallel_size: _TensorParallelSize = _ENGINE.tensor_parallel_size,
    distributed_backend: Annotated[
        str | None,
        _flag("DISTRIBUTED_BACKEND", "Capacity", "nccl on GPUs, or gloo, which can share one."),
    ] = None,
    spec_method: Annotated[
        str | None, _flag("SPEC_METHOD", "Speculation", "ngram guesses from the text so far.")
    ] = None,
    spec_model: Annotated[
        str | None, _flag("SPEC_MODEL", "Speculation", "A small model with the same vocabulary.")
    ] = None,
    spec_tokens: Annotated[
        int | None, _flag("SPEC_TOKENS", "Speculation", "The most guesses a step; 4 by default.")
    ] = None,
) -> None:
    """Serve a model over HTTP."""
    given = dict(locals())
    from .serve import serve

    # Typer takes an empty variable for an unset one, which would open the server to all.
    if not (os.environ.get("ISOTOKEN_API_KEY", "unset") if api_key is None else api_key).strip():
        _fail("the API key is empty; leave it unset to serve without one", status=1)
    server = ServerConfig(**{name: given.pop(name) for name in vars(_SERVER)})
    try:
        status = serve(server, EngineConfig.checked(**given))
    except StartupError as error:
        _fail(str(error), status=1)
    raise typer.Exit(status)


@app.command()
def check(
    url: Annotated[str, typer.Argument(help="The server, with or without /v1.")],
    model: Annotated[
        str | None, _flag("CHECK_MODEL", "Options", "The first that it lists by default.")
    ] = None,
    api_key: Annotated[str | None, _flag("API_KEY", "Options", "Sent as a bearer token.")] = None,
    chat: Annotated[bool, _flag("CHECK_CHAT", "Options", "Use the chat route.")] = False,
    rounds: Annotated[
        int, _flag("CHECK_ROUNDS", "Options", "Runs under load.", min=1, max=100)
    ] = 5,
    concurrency: Annotated[
        int, _flag("CHECK_CONCURRENCY", "Options", "Other requests at most.", min=1, max=256)
    ] = 16,
    max_tokens: Annotated[
        int, _flag("CHECK_MAX_TOKENS", "Options", "In each reply.", min=1, max=4096)
    ] = 32,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Is an OpenAI-compatible server reproducible? Exits 0 if so, 1 if not, 2 if it cannot tell."""
    from .check.client import CheckError, Client
    from .check.trial import run_trial
    from .check.verdict import show

    try:
        with Client(url, model, api_key, chat) as client:
            verdict = run_trial(client, rounds, concurrency, max_tokens)
    except CheckError as error:
        _fail(str(error), status=2)
    if as_json:
        typer.echo(json.dumps(verdict.as_json(), indent=2))
    else:
        show(verdict)
    raise typer.Exit(0 if verdict.reproducible else 1)


@app.command()
def verify(
    file: Annotated[str, typer.Argument(help="Written by serve --record; - is standard input.")],
    model: Annotated[
        str | None, _flag("VERIFY_MODEL", "Model", "In place of each record's model and revision.")
    ] = None,
    revision: Annotated[
        str | None, _flag("VERIFY_REVISION", "Model", "In place of each record's revision.")
    ] = None,
    device: _Device = _ENGINE.device,
    max_num_seqs: _MaxNumSeqs = _ENGINE.max_num_seqs,
    max_num_batched_tokens: _MaxNumBatchedTokens = None,
    gpu_memory_utilization: _GpuMemoryUtilization = _ENGINE.gpu_memory_utilization,
    kv_cache_tokens: _KvCacheTokens = None,
    enforce_eager: _EnforceEager = _ENGINE.enforce_eager,
    threads: _Threads = None,
    tensor_parallel_size: _TensorParallelSize = _ENGINE.tensor_parallel_size,
) -> None:
    """Recompute recorded replies. Exits 0 if every one matches, and 1 if not."""
    given = {name: value for name, value in locals().items() if value is not None}
    del given["file"]
    try:
        EngineConfig.checked(**given)
        with sys.stdin.buffer if file == "-" else open(file, "rb") as records:
            from .verify.run import verify

            matched = verify(records, given)
    except (StartupError, OSError) as error:
        _fail(str(error), status=1)
    raise typer.Exit(0 if matched else 1)


def _fail(message: str, status: int) -> NoReturn:
    typer.echo(f"isotoken: {message}", err=True)
    raise typer.Exit(status)


def main() -> None:
    app(prog_name="isotoken")
