"""Check and create experiments. The code is read here, and the config judged where it will run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from undeterred.config.loading import Draft
from undeterred.orchestration.submitting import preflight
from undeterred.orchestration.submitting.preflight import Findings
from undeterred.orchestration.submitting.submit import gather
from undeterred.service import access
from undeterred.service.arguments import logger
from undeterred.service.host import Proposal
from undeterred.system.home import Home


def submit(
    home: Home,
    draft: Draft,
    code: Path | None,
    *,
    template: str | None = None,
    includes: Sequence[Path] = (),
    slots: int | None = None,
    project_id: int | None = None,
    test_mode: bool = False,
    executor: str | None = None,
) -> int:
    """Add a paused experiment and return its id. Nothing is added if it could not run."""
    proposal = Proposal(draft, template, str((code or Path()).absolute()), slots, executor)
    inspection = access.host(home).inspect(proposal)
    Findings(inspection.refusals, inspection.warnings).enforce(logger.warning)
    source, packed = gather(code, includes, inspection.linked, inspection.secrets, logger.warning)
    with access.connect(home) as service:
        return service.control.submit(proposal, source, packed, project_id, test_mode)


def check(
    home: Home, draft: Draft, code: Path, template: str | None, executor: str | None = None
) -> tuple[dict[str, Any], Findings]:
    """The resolved config, and all that submitting it would find."""
    proposal = Proposal(draft, template, str(code.absolute()), executor=executor)
    inspection = access.host(home).inspect(proposal, with_callbacks=True)
    found = Findings(inspection.refusals, inspection.warnings)
    return inspection.config, preflight.with_code(found, code, inspection.linked)
