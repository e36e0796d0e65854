import runpy

from support import ROOT

script = runpy.run_path(str(ROOT / "scripts" / "drawn_views.py"))


def test_the_paired_interval_by_hand():
    # The differences are 100, 100, -100, 0, 0: mean 20, standard error 37.42, and t is 2.776 at 4 degrees of freedom.
    found = script["paired"]([True, True, False, True, False], [False, False, True, True, False])
    assert found == [60, 2, 1, 20, "-83.9 to +123.9"]


def test_a_draw_of_every_image_gives_the_scores_of_whole_streams(train_cote, tmp_path):
    keys = ["TTA.COTE.HIGH_LR", 0, "TTA.COTE.LAMBDA", 0.8, "TTA.COTE.TAU", 1, "TTA.TPT.LR", 0.5]
    routing = train_cote("routing", *keys, "TTA.COTE.LOW_LR", 0)
    adapted = train_cote("adapted", *keys, "TTA.COTE.LOW_LR", 50, "TTA.METHODS", "COTE,TPT")
    found = script["outcomes"](tmp_path / "routing", 10**6, {"TTA.COTE.LOW_LR": 50})

    def streams(results, row):
        return [client[stream] for client in results["clients"][row].values() for stream in script["STREAMS"]]

    assert {stream["route"] for stream in streams(routing, "COTE")} == {"local", "global"}
    for row, results, its_name in (
        ("Routing alone", routing, "COTE"),
        ("COTE's low step", adapted, "COTE"),
        ("TPT, from the local prompt", adapted, "TPT"),
    ):
        assert sum(found[row]) == sum(stream["correct"] for stream in streams(results, its_name))
    assert found["COTE's low step"] != found["Routing alone"] != found["TPT, from the local prompt"]
