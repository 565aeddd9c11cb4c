"""`stagewise demo`."""

from pipeline.commands import options

_NEXT = """\
  stagewise show demo:recommended   each stage's time and memory
  stagewise export demo:recommended the launch flags
  stagewise report demo             one HTML page with the charts
  stagewise sql "FROM candidates LIMIT 3" --json
  stagewise mlflow-ui               browse the candidates
  stagewise search --model qwen3-30b-a3b --device h100-sxm-80gb --seq-len 4096 \\
      --nodes 4 --global-batch 256"""


def demo(track: options.Track = None, as_json: options.Json = False, home: options.Home = None) -> None:
    """Plan Llama-3-70B on 64 H100s, log it, and explain a slowdown from profiles and one from logs.

    It needs no GPU: the profiles are estimates. They are stored as demo-old and demo-new, the search as demo,
    and the two made-up logs as demo-monday and demo-tuesday.

    Example: stagewise demo
    """
    from pipeline.report.comparison import comparisons_json, print_comparisons
    from pipeline.report.plan_json import search_json
    from pipeline.report.plan_screen import print_answer, print_other_notes
    from pipeline.report.terminal import notice, print_json, say
    from pipeline.store.store import Store
    from pipeline.workflows import demo as example
    from pipeline.workflows import demo_logs
    from pipeline.workflows.compare import compare
    from pipeline.workflows.plan import run_search
    from pipeline.workflows.tracking import check_track, track_search

    check_track(track)
    store, step = Store(home), notice if as_json else say
    step(f"1. Estimate {example.MODEL} on {example.DEVICE} from its spec sheet, and store the profile.")
    example.store_profiles(store)
    step(f"2. Search the ways to split it over {example.NODES} nodes.\n")
    search = run_search(store, example.search_request())
    if not as_json:
        print_answer(search)
    print_other_notes(search.result.notes, verbose=False)
    step(f"\n3. The search is in the store in {store.home}, which MLflow mirrors.")
    track_search(store, search.search_id, track)
    step("\n4. A new version is slower. Where?\n")
    comparisons = compare(store, [example.OLD, example.NEW], candidate=f"{search.search_id}:recommended")
    if not as_json:
        print_comparisons(comparisons)
    step(f"\n5. A run got slower, and there are only its logs, in {demo_logs.store_logs(store)}. Why?")
    step(f"{demo_logs.PLANTED}\n")
    from_logs = compare(store, [demo_logs.OLD, demo_logs.NEW], kind="runs")
    if as_json:
        documents = {"comparison": comparisons, "log_comparison": from_logs}
        print_json(
            search_json(search) | {key: comparisons_json(each, None) for key, each in documents.items()}
        )
    else:
        print_comparisons(from_logs)
    step(f"\nTry next:\n{_NEXT}")
