import logging

from fed.utils.log import Log


def test_overlapping_runs_may_close_in_the_order_in_which_they_opened(capsys):
    logger, first, second = logging.getLogger("fed"), Log().listening(), Log().listening()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    logger.info("for the second")
    second.__exit__(None, None, None)
    logger.info("for neither")
    assert capsys.readouterr().out == "for the second\n"
    assert (logger.level, logger.propagate) == (logging.NOTSET, True)
