"""Files as editors, Windows and macOS save them mean what clean ones do."""

import unicodedata

import pytest
from support import NO_OP, undeterred

from undeterred import client
from undeterred.config import load_config

SITE = """\
defaults:
  project: Vidéo
templates:
  été:
    labels: [référence]
"""
CONFIG = f"""\
name: Café
entrypoint: {NO_OP}
searcher: {{name: single, metric: validation_error, max_length: {{batches: 4}}}}
hyperparameters:
  encodeur: {{durée: 3, lr: 5e-4}}
  décodeur: {{durée: 3, lr: 0.1}}
"""
WITH_ANCHORS = CONFIG.replace("encodeur: ", "encodeur: &base ").replace(
    "{durée: 3, lr: 0.1}", "{<<: *base, lr: 0.1}"
)


def decomposed(text):
    return unicodedata.normalize("NFD", text)


SAVED = {
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "decomposed": lambda text: decomposed(text).encode(),
}


@pytest.fixture
def save(tmp_path, monkeypatch):
    def save(encode, config=WITH_ANCHORS):
        folder = tmp_path / decomposed("Mes expériences (2)")
        folder.mkdir(exist_ok=True)
        (site := tmp_path / "site file.yaml").write_bytes(encode(SITE))
        monkeypatch.setenv("UNDETERRED_SITE", str(site))
        (path := folder / "my config.yaml").write_bytes(encode(config))
        return path

    return save


@pytest.mark.parametrize("way", SAVED)
def test_a_config_and_a_site_file_mean_the_same_however_saved(save, way):
    override = "hyperparameters.décodeur.durée=4"
    clean = load_config(save(str.encode, CONFIG), [override], "été")
    assert clean.written["hyperparameters"]["décodeur"] == {"durée": 4, "lr": 0.1}
    assert load_config(save(SAVED[way]), [decomposed(override)], decomposed("été")) == clean


def test_text_that_may_name_a_file_is_kept_as_written_with_a_warning(load):
    loaded = load(decomposed("data:\n  name: données"))
    assert loaded.config.data["name"] == decomposed("données")
    (warning,) = loaded.warnings
    assert warning.startswith("exp.yaml:2: data.name has an accent that is apart from its letter")


def test_all_of_it_at_once_runs_and_is_found_by_typed_names(save):
    path = save(lambda text: SAVED["powershell"](decomposed(text)))
    undeterred("run", path, "--template", "été")
    typed = "name = 'Café' and project = 'Vidéo' and labels contains 'référence'"
    (trial,) = client.find_trials(f"{typed} and hparams.décodeur.durée = 3 and state = 'completed'")
    assert trial.hparams["encodeur"] == {"durée": 3, "lr": 5e-4}
