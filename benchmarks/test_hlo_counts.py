"""Tests of the kernel counts of a compiled GPU program."""

from benchmarks.hlo_counts import list_launches

PROGRAM = """
%fused (a: f32[9]) -> f32[9] {
  %a = f32[9]{0} parameter(0)
  ROOT %inside = f32[9]{0} negate(%a)
}

ENTRY %main (x: bf16[10,4]) -> f32[10,4] {
  %x = bf16[10,4]{1,0} parameter(0)
  %loop_add_fusion.3 = (f32[10,4]{1,0}, pred[10]{0}) fusion(%x), kind=kLoop, calls=%fused
  %first = f32[10,4]{1,0} get-tuple-element(%loop_add_fusion.3), index=0
  %conv = (bf16[5]{0}, u8[999]{0}) custom-call(%x, %first), custom_call_target="__cudnn$conv"
  %all-reduce-start = ((f32[10,4]{1,0}), f32[10,4]{1,0}) all-reduce-start(%first), channel_id=1
  ROOT %all-reduce-done = f32[10,4]{1,0} all-reduce-done(%all-reduce-start)
}
"""


def test_list_launches_counts_operands_and_results_but_not_workspaces():
    assert [launch[:4] for launch in list_launches(PROGRAM)] == [
        ("loop_add_fusion", 80, 170, False),
        ("__cudnn$conv", 240, 10, False),
        ("all-reduce", 160, 160, True),
    ]


def test_list_launches_with_loop_repeats_body_for_each_iteration():
    loop = '  %loop = f32[9]{0} while(%x), body=%fused, config={"known_trip_count":{"n":"3"}}\n'
    launches = list_launches(PROGRAM.replace("  %first", loop + "  %first"))
    assert [launch[:3] for launch in launches[1:4]] == [("negate", 36, 36)] * 3 and len(
        launches
    ) == 6
    unbounded_program = PROGRAM.replace("  %first", loop.partition(", config")[0] + "\n  %first")
    assert len(list_launches(unbounded_program)) == 3
