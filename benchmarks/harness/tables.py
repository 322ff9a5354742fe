"""Results as Markdown tables and as lines of JSON. `times` always holds a `Time` for each build, by name."""

import dataclasses
import json
import statistics


def table(header, rows):
    """In Markdown, with the first column to the left."""
    lines = [header, ["--", *["--:"] * (len(header) - 1)], *rows]
    print("\n".join(f"| {' | '.join(map(str, line))} |" for line in lines) + "\n", flush=True)


def record(path, *rows):
    """Appends a line of JSON for each row."""
    with open(path, "a") as file:
        for row in rows:
            print(json.dumps(row, default=dataclasses.asdict), file=file)


def speed_up(times, slow, fast):
    return times[slow].micros / times[fast].micros


def time_cells(times, builds=None, digits=1):
    """A cell for each of `builds`, or else of all. It is empty for one that was not timed."""
    return [f"{times[build].micros:.{digits}f}" if build in times else "" for build in builds or times]


def spread_cell(times, builds=None):
    """The largest spread of `builds`, or else of all."""
    return f"{max(times[build].spread for build in builds or times):.1%}"


def pair_table(subject, rows, slow, fast):
    """Compares two builds of each row, which has a "name" and "times"."""
    table(
        [subject, f"{slow} µs", f"{fast} µs", "speed-up", "spread"],
        (
            [
                row["name"],
                *time_cells(row["times"], [slow, fast]),
                f"{speed_up(row['times'], slow, fast):.2f}",
                spread_cell(row["times"]),
            ]
            for row in rows
        ),
    )


def by_family(rows):
    """The rows of each "family" that has a name, and then all of them as "all"."""
    families = {}
    for row in rows:
        if row["family"]:
            families.setdefault(row["family"], []).append(row)
    return families | {"all": rows} if rows else {}


def mean_speed_up(rows, slow, fast):
    return statistics.geometric_mean(speed_up(row["times"], slow, fast) for row in rows)


def least_speed_up(rows, slow, fast):
    return min(speed_up(row["times"], slow, fast) for row in rows)
