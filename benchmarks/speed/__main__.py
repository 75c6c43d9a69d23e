from benchmarks.results import run_benchmarks

run_benchmarks("benchmarks.speed")
