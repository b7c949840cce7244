"""A tensor-parallel server: under torchrun, and when one of its ranks dies."""

import socket
import sys

import psutil
from servers import Server, eventually, has_ended

from isotoken import LLM, SamplingParams


def test_a_rank_that_dies_while_the_server_is_idle_ends_it_and_the_other_ranks(
    tiny_qwen3, tmp_path
):
    flags = "--device", "cpu", "--tensor-parallel-size", 4
    with Server(tiny_qwen3, *flags, environment={"TMPDIR": str(tmp_path)}) as server:
        assert server.ask(prompt="Tea", max_tokens=3, ignore_eos=True)["usage"]["total_tokens"] > 3
        ranks = [server.engine_process, *server.engine_process.children()]
        assert len(ranks) == 4
        [meeting] = tmp_path.glob("isotoken-ranks-*")
        ranks[2].kill()
        assert server.process.wait(30) == 1
        assert "rank has died" in server.log
        eventually(lambda: all(map(has_ended, ranks)), seconds=30)
    assert not meeting.exists()


def test_ranks_of_two_torchruns_join_and_give_one_ranks_bits(tiny_llama):
    """Each torchrun stands for a machine."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]

    def node(rank):
        meeting = f"--nnodes 2 --node-rank {rank} --master-addr 127.0.0.1 --master-port {port}"
        command = [sys.executable, "-m", "torch.distributed.run", *meeting.split()]
        flags = tiny_llama, "--device", "cpu", "--tensor-parallel-size", 2
        options = {"environment": {"GLOO_SOCKET_IFNAME": "lo"}, "wait": rank == 0}
        return Server(*flags, command=[*command, "-m", "isotoken"], **options)

    fields = {"seed": 3, "max_tokens": 20, "logprobs": 0}
    with node(1) as second, node(0) as first:
        reply = first.ask(prompt="Tea", **fields)
        processes = [
            process
            for each in (first, second)
            for process in psutil.Process(each.process.pid).children(recursive=True)
        ]
        first.process.terminate()
        eventually(lambda: all(map(has_ended, processes)), seconds=30)
    with LLM(tiny_llama, device="cpu") as llm:
        [choice] = llm.generate("Tea", SamplingParams(**fields))[0].outputs
    assert reply["system_fingerprint"] == llm.fingerprint
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == choice.token_logprobs
