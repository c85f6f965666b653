from lungfish.supervision.policy import BUSY_SECONDS, CRASH_LOOP_DEATHS, LONGEST_DELAY, HangDetector, Restarts


def ticks_until_hung(detector, busy):
    ticks = 0
    while not detector.hung:
        detector.tick(busy)
        ticks += 1
    return ticks


def test_a_child_is_hung_once_three_whole_intervals_pass_in_silence():
    assert ticks_until_hung(HangDetector(1.0), busy=False) == 4


def test_a_heartbeat_forgives_the_silence_before_it():
    detector = HangDetector(1.0)
    for _ in range(100):
        detector.tick(busy=False)
        detector.tick(busy=False)
        assert not detector.hung
        detector.heard()


def test_a_silent_child_that_is_visibly_running_gets_long_but_not_for_ever():
    assert ticks_until_hung(HangDetector(0.5), busy=True) == 2 * BUSY_SECONDS + 1


def test_only_deaths_with_no_work_between_them_back_off_and_end_the_server():
    unlucky, looping = Restarts(), Restarts()
    for _ in range(100):
        unlucky.worked()
        assert unlucky.died() == 0
    delays = [looping.died() for _ in range(CRASH_LOOP_DEATHS)]
    assert delays[:4] == [0, 0.1, 0.2, 0.4]
    assert (unlucky.looping, looping.looping) == (False, True)
    assert max(looping.died() for _ in range(5000)) == LONGEST_DELAY
