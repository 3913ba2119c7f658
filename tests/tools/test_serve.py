"""`transformers serve`, which loads its model in a process of its own."""

import json
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
from launcher import LAUNCHER, counts
from transformers import AutoModelForCausalLM, AutoTokenizer

LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_until_it_listens(server, port):
    deadline = time.monotonic() + 300
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.2)
    pytest.fail("the server did not start")


def chat(port, model, text):
    body = {"model": model, "messages": [{"role": "user", "content": text}]}
    body |= {"max_tokens": 6, "temperature": 0, "stop": ["w5 w5"]}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    with LOOPBACK.open(request, timeout=300) as response:
        return json.load(response)["choices"][0]["message"]["content"]


def test_chat_requests_get_stocks_answers_and_share_a_prefix(model_folder, words, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, *LAUNCHER, "transformers", "serve", str(model_folder)]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    texts = [f"{words(40, 0)} {ending}" for ending in ("w1 w2", "w3 w4")]
    log = tmp_path / "log"
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            wait_until_it_listens(server, port)
            answers = [chat(port, str(model_folder), text) for text in texts]
        finally:
            server.send_signal(signal.SIGTERM)
            server.wait(timeout=60)
            print(log.read_text())

    model = AutoModelForCausalLM.from_pretrained(model_folder)
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    for text, answer in zip(texts, answers, strict=True):
        output = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=6)
        assert answer.split() == tokenizer.decode(output[0, 42:], skip_special_tokens=True).split()
    assert counts(log.read_text()) == ((42 + 5) + (2 + 5), 40)
