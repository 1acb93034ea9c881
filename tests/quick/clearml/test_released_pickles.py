"""A logger, a task and a run that commit efebe41 pickled into a checkpoint still work."""

from pathlib import Path

from undeterred.harness import unpickling


def test_a_released_logger_reports_through_its_task_and_run(capsys):
    with (Path(__file__).parents[2] / "released" / "logger.pkl").open("rb") as file:
        logger, task = unpickling.load(file)

    assert (task.id, task.name, task.get_project_name()) == ("7", "mnist", "vision")
    assert (task.run.name, task.run.last_step) == ("mnist", 4)
    logger.report_scalar("loss", "loss", 0.5, None)
    assert task.get_last_iteration() == 5
    logger.report_text("resumed")
    assert capsys.readouterr().out == "resumed\n"
