"""A long list of the kind that a dataset of image files holds."""


def file_list() -> list[tuple[str, int]]:
    return [(f"images/{number:07}.jpg", number % 1000) for number in range(1_000_000)]
