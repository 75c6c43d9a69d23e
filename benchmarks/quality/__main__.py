from benchmarks.results import run

run("benchmarks.quality")
