"""Command lines that people bring from vLLM: each parses, plans on its hardware, and serves."""

import codecs
import importlib.metadata
import json
import re
import shlex

import pytest
import yaml

from contracts import vllm_flags
from contracts.errors import StartupError
from contracts.model_list import parse_models
from contracts.settings import parse_settings
from serve_app.cli.commands import engine_parser, main
from serve_app.cli.flags import given_settings
from tests.support import models
from tests.support.quantized import quantize
from tests.support.server import Server

KEYS = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads intermediate_size"
SHAPES = {
    "mistral-large": ("Mistral", (88, 12288, 96, 8, 28672), 32768, 131072),
    "qwen-72b": ("Qwen2", (80, 8192, 64, 8, 29568), 152064, 32768),
    "qwen-72b-gptq": ("Qwen2", (80, 8192, 64, 8, 29696), 152064, 32768),
    "llama-8b": ("Llama", (32, 4096, 32, 8, 14336), 128256, 131072),
    "qwen-1m": ("Qwen2", (28, 3584, 28, 4, 18944), 152064, 1010000),
}
QUANTIZED = {"mistral-large": "awq", "qwen-72b-gptq": "gptq"}
L40S = (
    "--host 0.0.0.0 --model M --disable-custom-all-reduce --distributed-executor-backend ray "
    "--tensor-parallel-size 4 --max-model-len 102400 --max-num-seqs 16 --num-scheduler-steps 8 "
    "--trust-remote-code --kv-cache-dtype fp8_e4m3 --use-v2-block-manager "
    "--enable-chunked-prefill=False --quantization awq_marlin"
)
A800 = "M --tensor-parallel-size 4 --enable-prefix-caching"
V100 = (
    "--host 0.0.0.0 --dtype=half --tensor-parallel-size 8 --enforce-eager --num-scheduler-steps 8 "
    "--gpu_memory_utilization 0.95 --enable-chunked-prefill=false --max-model-len=4096 "
    "--trust-remote-code --served-model-name NAME --model M"
)
RTX_2080 = (
    "--model M --tensor-parallel-size=4 --gpu-memory-utilization 0.9 --max-model-len 32678 "
    "--enable-prefix-caching --served-model-name qwen --swap-space 8 --disable-log-requests "
    "--quantization gptq --compilation-config 0"
)
MILLION = "M --max-model-len 1010000 --enable-chunked-prefill --max-num-batched-tokens 131072"


def words(line, model="M"):
    return [str(model) if word == "M" else word for word in shlex.split(line)]


def parse(line):
    return parse_settings(given_settings(engine_parser("serve", "").read(words(line))))


@pytest.fixture
def plan(tmp_path, capsys):
    def run(shape, line):
        family, sizes, vocab, context = SHAPES[shape]
        config = dict(zip(KEYS.split(), sizes, strict=True)) | {"sliding_window": None}
        config |= {"architectures": [f"{family}ForCausalLM"], "model_type": family.lower()}
        config |= {"vocab_size": vocab, "max_position_embeddings": context}
        if method := QUANTIZED.get(shape):
            config["quantization_config"] = {"quant_method": method, "bits": 4, "group_size": 128}
        (tmp_path / "config.json").write_text(json.dumps(config))
        main(["plan", *words(line, tmp_path)])
        return " ".join(capsys.readouterr().out.split())

    return run


@pytest.mark.parametrize(
    ("shape", "line", "variable", "expected"),
    [
        ("qwen-72b", f"{A800} --gpus 4xa800", "", ["in bfloat16", "48-63 6-7", "triton chosen"]),
        ("llama-8b", f"{V100} --gpus 8xV100:16", "", ["in float16", "xformers chosen"]),
        ("mistral-large", f"{L40S} --gpus 8xl40s", "FLASHINFER", ["flashinfer chosen", "e4m3"]),
        (
            "qwen-72b-gptq",
            f"{RTX_2080} --gpus 4x2080ti:22",
            "XFORMERS",
            ["in float16 and gptq", "xformers chosen"],
        ),
        ("qwen-1m", f"{MILLION} --tensor_parallel_size 2 --gpus 2xh100", "", ["1,010,000"]),
        ("qwen-1m", f"{MILLION} --quantization fp8 -tp 2 --gpus 2xh100", "", ["and fp8"]),
        ("qwen-1m", f"{MILLION} --pipeline_parallel_size 4 --gpus 4xa100", "", ["1,010,000"]),
        (
            "llama-8b",
            "M --gpus a100:80,v100:32",
            "",
            ["in float16", "triton chosen", "xformers chosen"],
        ),
    ],
)
def test_a_line_plans_on_its_hardware(plan, monkeypatch, shape, line, variable, expected):
    monkeypatch.setenv("VLLM_ATTENTION_BACKEND", variable)
    monkeypatch.setenv("VLLM_USE_V1", "1")
    output = plan(shape, line)
    assert all(words in output for words in expected), output


@pytest.mark.parametrize(
    ("shape", "line", "message"),
    [
        ("qwen-72b", "M --gpus 2xl40s", "Too little memory .* 67.5 GiB for weights"),
        ("qwen-72b", f"{RTX_2080} --gpus 4x2080ti:22", "the checkpoint is not quantized"),
        ("llama-8b", "M --max-model-len 128K --gpus l4", r"can hold at most \d+ tokens"),
        ("llama-8b", "M --max-model-len 200k --gpus h100", "context is 131072"),
        ("llama-8b", "M --dtype bfloat16 --gpus v100", "no bfloat16"),
        ("llama-8b", "M -tp 4 --gpus 2xh100", "needs 4 GPUs, but there are 2"),
        ("llama-8b", "M --gpus 2xgtx", "Can't read the GPU"),
    ],
)
def test_what_cannot_work_says_what_would(plan, shape, line, message):
    with pytest.raises(SystemExit, match=message):
        plan(shape, line)


def test_a_card_has_the_memory_that_cuda_sees(plan):
    assert "L4 22.0 GiB" in plan("llama-8b", "M --gpus l4")
    assert "A100 39.4 GiB" in plan("llama-8b", "M --gpus a100:40")


@pytest.mark.parametrize(
    ("shape", "line", "expected"),
    [
        ("llama-8b", "M --gpus t4", ["-q fp8", "-tp 2"]),
        ("llama-8b", "M --gpus l4 --max-model-len 14k", ["--no-standby", "--max-model-len auto"]),
        ("qwen-72b", "M --gpus h100", ["-q fp8 --no-standby --gpu-memory-utilization 0.96"]),
        ("qwen-72b", "M --gpus 2080ti", ["-tp 8 -pp 3"]),
    ],
)
def test_the_flags_that_a_refusal_names_do_fit(plan, shape, line, expected):
    with pytest.raises(SystemExit, match="would fit") as refusal:
        plan(shape, line)
    pattern = r"\n  (.*?)(?:, on (\d+) x (\w+))?, for a context of (\S+)"
    named = re.findall(pattern, str(refusal.value))
    assert set(expected) <= {flags for flags, *_ in named}
    for flags, count, name, context in named:
        gpus = f"--gpus {count}x{name}" if count else ""
        assert f"Context: {context}." in plan(shape, f"{line} {flags} {gpus}")


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("", "1,024 tokens: 7 8,000 tokens: 1 Attention"),
        ("--request-len 801", "801 tokens: 9 Attention"),  # 51 blocks each
        ("--request-len 16", "16 tokens: 256, or 500 with a higher --max-num-seqs"),
        ("--request-len 8K", "8,192 tokens: none"),
    ],
)
def test_a_plan_counts_the_requests_that_fit(plan, more, expected):
    assert expected in plan("llama-8b", f"M --gpus h100 --num-gpu-blocks-override 500 {more}")


def test_the_pool_takes_the_bytes_that_it_is_given(plan):
    """A token takes 128 KiB, and a block a little more for its checksums."""
    line = "M --gpus h100 --gpu-memory-utilization 0.1 --max-model-len auto --kv-cache-memory-bytes"
    assert "Context: 32,752." in plan("llama-8b", f"{line} 4G")
    with pytest.raises(SystemExit, match="There is room for"):
        plan("llama-8b", f"{line} 70G")
    with pytest.raises(SystemExit, match="Write a size such as 4G"):
        plan("llama-8b", f"{line} 4")


@pytest.mark.slow
def test_the_lines_serve_when_scaled_down(tiny, tmp_path):
    """All five at once, with the sizes cut down. Later flags win."""
    awq = {"quant_method": "awq", "bits": 4, "group_size": 32}
    model, _ = quantize(tiny, tmp_path, awq)
    lines = f"{A800} {MILLION} {RTX_2080} {L40S} {V100}".replace("--model M", "").replace(
        " M ", " "
    )
    sizes = "--host 127.0.0.1 -tp 2 --max-model-len 512 --no-standby --served-model-name NAME"
    sizes += " --swap-space 0.01 --num-gpu-blocks-override 32"
    sizes += """ --override-generation-config '{"max_new_tokens": 21}' --hf-token hf_secret"""
    with Server(
        *words(f"{lines} {sizes}", model), env={"VLLM_ATTENTION_BACKEND": "TORCH_SDPA"}
    ) as server:
        body = {"model": "NAME", "prompt": models.random_tokens(50), "max_tokens": 99, "seed": 1}
        whole = server.stream(**body).result()
        stop = whole[10]
        cut = server.complete(**body, stop_token_ids=[stop], ignore_eos=True).json()
        assert len(whole) == 21 and cut["usage"]["completion_tokens"] == whole.index(stop) + 1
        server.complete(prompt=[7] * 500, max_tokens=1)  # pushes the first prompt to the host
        again = server.complete(**body, ignore_eos=True, return_token_ids=True).json()
        assert again["choices"][0]["token_ids"] == whole
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 48
        assert server.log.count("have no effect") == 1 and "use_v2_block_manager" in server.log
        assert "Answers are cut at 21 tokens" in server.log
        assert "hf_secret" not in server.log + json.dumps(server.status())


def test_spellings():
    settings = parse("M --max_model_len=32k --dtype HALF --enforce-eager=TRUE --no-standby -pp 2")
    assert (settings.max_model_len, settings.dtype) == (32000, "float16")
    assert settings.enforce_eager and not settings.standby and settings.ranks == 2
    assert not parse("--enable_prefix_caching False M").enable_prefix_caching
    assert parse("""M --hf-overrides '{"a_b": 1}'""").hf_overrides == {"a_b": 1}
    for limit in ("image=2,video=0", """'{"image": 2}'""", """'{"image": {"count": 2}}'"""):
        assert parse(f"--limit-mm-per-prompt {limit} --model M").max_images == 2
    hosts = parse("M --allowed-media-domains A.example b.example,::1").allowed_media_domains
    assert hosts == ["a.example", "b.example", "::1"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("M --max-modle-len 5", "Did you mean --max-model-len"),
        ("M --lora-modules a=b", "needs enable_lora"),
        ("M --enable-lora --lora-modules a", "name=path"),
        ("M --enable-lora --lora-modules a=b a=c", "a comes twice"),
        ("M --enable-lora --lora-dtype float16", "the model's dtype"),
        ("M --num-speculative-tokens 3", "Put it in --speculative-config"),
        ("--limit-mm-per-prompt images=1 --model M", "limit_mm_per_prompt can't be"),
        ("M --allowed-media-domains https://a.example", "name alone"),
        ("M --allowed-local-media-path /data", "Send data: URLs"),
        ("M --rope-scaling {}", "in --hf-overrides"),
        ("M --kv-offloading-size 8", "Set --swap-space"),
        ("M --enable-ssl-refresh", "Restart the server"),
        ("M --enforce-eager=maybe", "true or false"),
        ("M --gpu-memory-utilization 90", "gpu_memory_utilization can't be '90'"),
        ("M --hf-overrides {", "hf_overrides"),
        ("M --port 99999", "invalid port value"),
        ("--dtype half", "Name a model"),
        ("M -dpl 2", "Give --data-parallel-size alone"),
        ("M --no-scheduler-reserve-full-isl", "a vLLM setting that Stillup doesn't have"),
        ("M --hf-overrides.rope_theta=5", "Write it as JSON"),
    ],
)
def test_refused_flags(line, message):
    with pytest.raises(StartupError, match=message):
        parse(line)


def test_no_flag_of_vllm_is_taken_for_a_typing_mistake():
    parser = engine_parser("serve", "")
    flags = [f"--{name}" for name in vllm_flags.UNSUPPORTED]
    for flag in flags + [f"-{name}.key=1" for name in vllm_flags.SHORT_FORMS]:
        with pytest.raises(StartupError, match=r"is not supported|is a vLLM setting"):
            parser.read(["M", flag, "1"])
    for name in [*vllm_flags.UNSUPPORTED, "host", "port"]:
        with pytest.raises(StartupError, match=r"is not supported|is a vLLM setting"):
            parse_settings({"model": "M", name: 1})


def test_the_version(capsys):
    with pytest.raises(SystemExit) as ending:
        main(["--version"])
    assert ending.value.code == 0
    assert capsys.readouterr().out == f"stillup {importlib.metadata.version('stillup')}\n"


def test_a_hub_token_is_never_shown(tmp_path, capsys):
    assert parse("M --hf-token").hf_token is parse("M --hf-token=True").hf_token is None
    main(["plan", "M", "--hf-token", "hf_secret", "--yaml"])
    shown = capsys.readouterr().out + repr(parse("M --hf-token hf_secret"))
    (path := tmp_path / "flags.yaml").write_text('hf-token: "hf_secret')
    for line in ("M --hf-token 'hf_secret x'", "M --hf-tokn=hf_secret", f"M --config {path}"):
        with pytest.raises(StartupError) as refusal:
            parse(line)
        shown += str(refusal.value)
    assert "hf_secret" not in shown and "HF_TOKEN" in shown


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_as_windows_saves_it(tmp_path, encoding):
    text = "Model: a\r\nmax-model-len: 4K\r\nenforce_eager: yes\r\n"
    text += "served-model-name: [x, y]\r\nseed: 1\r\n"
    (path := tmp_path / "flags.yaml").write_bytes(codecs.encode(text, encoding))
    settings = parse(f"--config {path} --seed 2")
    assert (settings.model, settings.max_model_len, settings.enforce_eager) == ("a", 4096, True)
    assert (settings.served_model_name, settings.seed) == (["x", "y"], 2)
    assert parse(f"M --config {path}").model == "M"


def test_a_config_file_keeps_its_values_as_written(tmp_path):
    text = "served-model-name: [3.10]\nrevision: 0123456\nno-standby: true\nno-enforce-eager: no\n"
    (path := tmp_path / "flags.yaml").write_text(text)
    settings = parse(f"M --config {path} -O3 --tokenizer-mode auto")
    assert (settings.served_model_name, settings.revision) == (["3.10"], "0123456")
    assert settings.enforce_eager and not settings.standby


def test_nested_values_in_a_config_file(tmp_path):
    text = "hf-overrides:\n  rope_scaling: {rope_theta: 1e6}\n  id2label: {0: a}\n"
    (path := tmp_path / "flags.yaml").write_text(text)
    expected = {"rope_scaling": {"rope_theta": 1e6}, "id2label": {"0": "a"}}
    assert parse(f"M --config {path}").hf_overrides == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max-model-len: [1, 2]", "takes one value"),
        ("config: other.yaml", "names another config file"),
        ("kv-cache-memory-bytes: 4GB", "a size such as 32k or 4G"),
        ("seed:\N{NO-BREAK SPACE}1\ndtype: half", "no-break spaces"),
        ("api-key: \nseed: 1", "api-key is blank"),
        ("TENANT_KEYS:", "TENANT_KEYS is blank"),
    ],
)
def test_a_mistake_in_a_config_file_is_named(tmp_path, text, message):
    (path := tmp_path / "flags.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(StartupError, match=message):
        parse(f"M --config {path}")


@pytest.mark.parametrize("saved", ["{}\r\n", "\N{BYTE ORDER MARK}{}\r"])
def test_a_key_loses_the_marks_of_the_file_that_it_came_from(monkeypatch, saved):
    monkeypatch.setenv("STILLUP_API_KEY", saved.format("secret"))
    monkeypatch.setenv("STILLUP_TENANT_KEYS", saved.format('{"search": "other"}'))
    settings = parse("M")
    keys = *settings.api_key, *settings.tenant_keys["search"]
    assert [key.get_secret_value() for key in keys] == ["secret", "other"]


def test_a_key_in_a_config_file_may_begin_with_a_dash(tmp_path):
    (path := tmp_path / "flags.yaml").write_text('api-key: ["-a_b", "--c_d", e]')
    keys = parse(f"M --config {path}").api_key
    assert [key.get_secret_value() for key in keys] == ["-a_b", "--c_d", "e"]


def test_a_plan_checks_the_certificate(tmp_path):
    (path := tmp_path / "cert.pem").write_text("no certificate")
    with pytest.raises(SystemExit, match="in PEM"):
        main(["plan", "M", "--ssl-certfile", str(path)])


@pytest.mark.parametrize(
    "line",
    [
        V100,
        "M --enable-lora --lora-modules a=b/c d=/e=f",
        """M -sc '{"method": "ngram", "num_speculative_tokens": 3}' --swap-space 2""",
        "M --limit-mm-per-prompt image=2 --allowed-media-domains a.example --allowed-origins b",
        """M --hf-overrides '{"rope_theta": 1e6}' --override-generation-config '{"top_k": 2}'""",
    ],
)
def test_the_yaml_of_a_plan_has_the_same_settings(capsys, line):
    main(["plan", *words(line), "--yaml"])
    [application] = yaml.safe_load(capsys.readouterr().out)["applications"]
    assert parse_settings(application["args"]) == parse(line)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--gpus 8xh100 -dp 8", "one of 8 engines, which need 8 GPUs"),
        ("--gpus 8xh100 -dp 2", "one of 2 engines, which need 8 GPUs"),
        ("--gpus 2xh100 -tp 2 -dp 8", "one of 8 engines, which need 16 GPUs"),
    ],
)
def test_a_plan_deals_the_gpus_to_the_engines(plan, line, expected):
    assert expected in plan("llama-8b", f"M {line}")


def test_a_config_file_may_list_several_models(tmp_path):
    config = tmp_path / "models.yaml"
    config.write_text("models:\n  - a\n  - {model: b, max-model-len: 8K}\nmax-model-len: 100\n")
    flags = engine_parser("serve", "").read(["--config", str(config), "-dp", "2"])
    found = [
        (m.model, m.max_model_len, m.data_parallel_size)
        for m in parse_models(given_settings(flags))
    ]
    assert found == [("a", 100, 2), ("b", 8192, 2)]
    with pytest.raises(SystemExit, match="Plan one model at a time"):
        main(["plan", "--config", str(config)])


def test_a_repeated_list_is_not_cut_short_in_silence(caplog):
    assert parse("M --served-model-name a b --seed 1 --seed 2").served_model_name == ["a", "b"]
    assert not caplog.records
    assert parse("M --served-model-name a --served_model_name=b").served_model_name == ["b"]
    assert "--served-model-name is repeated, and only the last one counts" in caplog.text
