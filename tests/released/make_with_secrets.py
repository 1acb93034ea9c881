"""Make with-secrets.tgz: a store and an archive of commit efebe41, with secrets in the clear.

PYTHONPATH=<a checkout of efebe41>/src python make_with_secrets.py secrets

Each made-up secret is `Planted`, its place, and `7q3z9x`. No other text has the word.
"""

import shutil
import signal
import subprocess
import tarfile
import time
from pathlib import Path

from make import SITECUSTOMIZE, WORK, anonymous, run, start, write


def secret(place):
    return f"Planted{place}7q3z9x"


# It prints each secret's place with a hash, so that a test can tell that it had the true ones.
TRAIN = """
import json, os, pathlib, sys, time, zlib
import determined as det
import settings

info = det.get_cluster_info()
given = {
    "Hparam": info.trial.hparams["hf_token"],
    "Data": info.user_data["api_key"],
    "Variable": os.environ["WANDB_API_KEY"],
    "Entrypoint": sys.argv[2],
    "Module": settings.API_KEY,
    "Dotenv": pathlib.Path(".env").read_text().split()[0].partition("=")[2],
}
print("has", {place: zlib.crc32(text.encode()) for place, text in given.items()})
print("connecting with", *given.values())
with det.core.init() as context:
    pathlib.Path("used.txt").write_text(" ".join(given.values()))
    pathlib.Path("long.log").write_text(("x" * 999 + "\\n") * 5000 + given["Data"])
    context.run.log_artifact("used", {"all": [*given.values()]}, metadata={"by": given["Data"]})
    context.run.log_table("used", "all", [["value"], [given["Dotenv"]]], step=1)
    step = 2 if info.latest_checkpoint else 1
    context.train.report_validation_metrics(step, {"loss": 1 / step, "by": given["Hparam"]})
    with context.checkpoint.store_path({"steps_completed": step}) as (folder, _):
        (folder / "weights.bin").write_bytes(bytes(range(256)))
        (folder / "args.json").write_text(json.dumps(given))
    if step == 1:
        pathlib.Path(os.environ["PAUSE_FLAG"]).touch()
        while not context.preempt.should_preempt():
            time.sleep(0.05)
"""

PAUSED = {
    "name": "paused",
    "entrypoint": f"python3 train.py --db-password {secret('Entrypoint')}",
    "hyperparameters": {"hf_token": secret("Hparam"), "pool_token": "cls"},
    "data": {"api_key": secret("Data")},
    "environment": {"environment_variables": [f"WANDB_API_KEY={secret('Variable')}"]},
    "searcher": {"name": "single", "metric": "loss"},
}

MODEL = """
import torch
from undeterred import Callback, pytorch

class Notify(Callback):
    def __init__(self, url, password):
        pass

class Trial(pytorch.PyTorchTrial):
    def __init__(self, context):
        self.context = context
        self.model = context.wrap_model(torch.nn.Linear(1, 1))
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), 0.1))

    def build_training_data_loader(self):
        return pytorch.DataLoader(torch.ones(2, 1), batch_size=1)

    build_validation_data_loader = build_training_data_loader

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.context.backward(loss := self.model(batch).sum())
        self.context.step_optimizer(self.optimizer)
        return {"loss": loss}

    def evaluate_batch(self, batch):
        return {"loss": self.model(batch).sum()}
"""

NOTIFY = {"url": f"https://example.org/hook/{secret('Hook')}", "password": secret("Callback")}
SEARCH = {
    "name": "search",
    "entrypoint": "model:Trial",
    "hyperparameters": {"hf_token": {"type": "categorical", "vals": [secret("B"), secret("A")]}},
    "callbacks": [{"class": "model:Notify", "args": NOTIFY}],
    "searcher": {
        "name": "grid",
        "metric": "loss",
        "max_length": {"batches": 2},
        "max_concurrent_trials": 1,
    },
}

# That release knew `--openai-key` as no secret. It is killed, so its journal is not ingested.
SCRIPT = """
import argparse, os, signal
from torch.utils.tensorboard import SummaryWriter
from model import Trial
from undeterred import pytorch

parser = argparse.ArgumentParser()
parser.add_argument("--openai-key")
print(args := parser.parse_args())
with pytorch.init(hparams=vars(args)) as context:
    pytorch.Trainer(Trial(context), context).fit(max_length=pytorch.Batch(1))
    with SummaryWriter(context.get_tensorboard_path()) as writer:
        writer.add_text("args", str(args))
        writer.add_scalar("after", 1.5)
    print("last words", flush=True)
    if not os.environ.get("SURVIVE"):
        os.kill(os.getpid(), signal.SIGKILL)
"""


def add_credentials(folder):
    write(f"{folder}/.env", f"SERVICE_TOKEN={secret('Dotenv')}\n")
    write(f"{folder}/.ssh/id_ed25519", secret("Ssh"))
    write(f"{folder}/settings.py", f'API_KEY = "{secret("Module")}"\n')


def main():
    WORK.mkdir()
    write("site/sitecustomize.py", SITECUSTOMIZE)
    write("paused/train.py", TRAIN)
    for folder in ("search", "script"):
        write(f"{folder}/model.py", MODEL)
    write("script/main.py", SCRIPT)
    git = ["git", "-C", WORK / "script", "-c", "user.name=ada", "-c", "user.email=ada@example.org"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        subprocess.run([*git, *command], check=True)
    write("script/model.py", f'{MODEL}\nDB_PASSWORD = "{secret("Diff")}"\n')
    for folder in ("paused", "search", "script"):
        add_credentials(folder)

    paused = run("paused", PAUSED, PAUSE_FLAG=str(WORK / "flag"))
    while not (WORK / "flag").exists():
        assert paused.poll() is None
        time.sleep(0.05)
    paused.send_signal(signal.SIGINT)
    paused.wait()
    assert run("search", SEARCH).wait() == 0
    script = WORK / "script" / "main.py", "--openai-key", secret("Command")
    assert start(*script, folder="script", SURVIVE="1").wait() == 0
    assert start("-m", "undeterred", "export", "1", "2", "3", "-o", "old.undeterred").wait() == 0
    assert start(*script, folder="script").wait() == -signal.SIGKILL

    with tarfile.open(Path(__file__).with_name("with-secrets.tgz"), "x:gz") as tar:
        for name in ("store", "old.undeterred"):
            tar.add(WORK / name, name, filter=anonymous)
    shutil.rmtree(WORK)


if __name__ == "__main__":
    main()
