"""The routes under `/api/v1`, a module for each subject."""

from undeterred.server.api import (
    comparisons,
    delivery,
    experiments,
    files,
    listings,
    models,
    operations,
    series,
    steering,
    trials,
    users,
)

ALL = [
    module.routes
    for module in (
        listings,
        experiments,
        steering,
        trials,
        series,
        files,
        comparisons,
        models,
        users,
        operations,
        delivery,
    )
]
