"""Command lines of the kind that model cards and containers' guides give, with only the program renamed."""

import shlex
import shutil

import psutil
import pytest

from tests.cli.scoring import TEXT
from tests.server.serving import MODEL, serving

COMMANDS = {
    "llama-cli": "chat",
    "main": "main",
    "llama-completion": "main",
    "llama-server": "serve",
    "llama-perplexity": "perplexity",
    "llama-imatrix": "imatrix",
    "llama-bench": "bench",
}
LINES = r"""
llama-cli -hf a/b-GGUF:Q8_0 --jinja --color -ngl 99 -fa -sm row --temp 0.6 --top-k 20 --top-p 0.95 \
  --min-p 0 --presence-penalty 1.5 -c 1024 -n 8 --no-context-shift
llama-cli -m model.gguf -co -cnv -p "You are a helpful assistant." -fa -ngl 80 -n 8
llama-cli --hf-repo a/b-GGUF --hf-file b-q4_k_m.gguf -p "The meaning of life is" -n 8
llama-cli --hf-repo a/b-GGUF --model b.Q4_K_M.gguf -p "The meaning of life is" -n 8
llama-cli --model model.gguf --threads -1 --ctx-size 1024 --n-gpu-layers 99 -ot ".ffn_.*_exps.=CPU" \
  --seed 3407 --prio 2 --temp 0.6 --repeat-penalty 1.1 --dry-multiplier 0.5 --min-p 0.01 -n 8 -no-cnv \
  --samplers "top_k;top_p;min_p;temperature;dry;typ_p;xtc" --prompt "<|im_start|>user\nHello<|im_end|>\n"
llama-cli -hf a/b-GGUF:UD-Q4_K_XL --mmproj mmproj-F16.gguf --temp 1.0 --top-p 0.95 --fit on --fit-ctx 512 \
  --chat-template-kwargs '{"enable_thinking": false}' -n 8
llama-cli -hf a/b-GGUF -c 0 --jinja --reasoning-format none --reasoning-budget 0 -n 8 --no-mmap \
  --numa distribute
llama-cli -m model.gguf --conversation --chat-template chatml -sys "Be brief." --simple-io -n 8 \
  --no-warmup
llama-cli -m model.gguf -n 8 --repeat_penalty 1.0 --color -i -r "User:" --in-prefix " " -f prompt.txt
llama-cli -m model.gguf --reasoning-budget 4 --reasoning-budget-message "Enough." -st -p Hello -n 8 -v
main -ngl 35 -m model.gguf --color -c 1024 --temp 0.7 --repeat_penalty 1.1 -n 8 -p "[INST] Hello [/INST]"
llama-completion -m model.gguf -no-cnv -p "I believe" -n 8 -t 1 -tb 1 --cpu-range 0-1 --cpu-strict 1 \
  --poll 0
llama-server --hf-repo a/b-GGUF --hf-file b-q4_k_m.gguf -c 1024
llama-server -hf a/b-GGUF --ctx-size 0 --jinja -ub 2048 -b 2048 -fa on --n-cpu-moe 2 \
  --reasoning-format auto --chat-template-kwargs '{"reasoning_effort": "high"}'
llama-server -hf a/b-GGUF:Q8_0 --jinja --reasoning-format deepseek -ngl 99 -fa -sm row --temp 0.6 \
  --no-context-shift
llama-server --model model.gguf --mmproj mmproj-F16.gguf --alias "a/b" --prio 3 --kv-unified --fit off \
  --reasoning-budget 256 --image-min-tokens 1024 -fitt 512,256 --slots --metrics --no-webui \
  --cache-reuse 256
LLAMA_ARG_MODEL=model.gguf LLAMA_ARG_CTX_SIZE=1024 LLAMA_ARG_N_PARALLEL=2 LLAMA_ARG_ENDPOINT_METRICS=1 \
  LLAMA_ARG_N_GPU_LAYERS=99 LLAMA_ARG_FLASH_ATTN=on llama-server
LLAMA_ARG_HF_REPO=a/b-GGUF LLAMA_ARG_HF_FILE=b.gguf LLAMA_ARG_NO_WEBUI=1 LLAMA_ARG_JINJA=true \
  LLAMA_ARG_THINK=none LLAMA_LOG_VERBOSITY=3 llama-server
llama-perplexity -m model.gguf -f prompt.txt -c 32 --chunks 1 -fa on -ngl 99 --seed 1337 --numa numactl \
  -np 4 --threads 1 --no-mmap
llama-imatrix -m model.gguf -f prompt.txt -o imatrix.dat -c 32 --chunks 1 -ngl 99 --verbosity 1 --no-ppl
llama-bench -m model.gguf -p 8 -n 1 -r 1 -fa 1 -sm row -mmp 0 --prio 1 --progress --no-warmup --delay 0
"""


@pytest.mark.parametrize("line", LINES.replace("\\\n", "").strip().splitlines(), ids=lambda line: line[:60])
def test_a_line_runs(ggrt, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    shutil.copy(MODEL.path, "model.gguf")
    (tmp_path / "prompt.txt").write_text(TEXT)
    monkeypatch.setattr("ggrt.fetching.fetch_model", lambda *_: MODEL.path)
    monkeypatch.setattr(psutil.Process, "nice", lambda *_: None)  # the tests keep their own priority
    program, *flags = shlex.split(line)
    while "=" in program:
        monkeypatch.setenv(*program.split("="))
        program, *flags = flags
    if COMMANDS[program] == "serve":
        with serving(*flags, model=None) as server:
            reply = server.post(
                "/v1/chat/completions", messages=[{"role": "user", "content": "a"}], max_tokens=2
            )
        assert reply["usage"]["completion_tokens"]
    else:
        result = ggrt(COMMANDS[program], *flags, stdin=b"Hello\n")
        assert result.out or (tmp_path / "imatrix.dat").exists()
