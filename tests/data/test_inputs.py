"""Inputs in the files that ``read_trajectories`` reads."""

import numpy as np
import pytest

import pyro_chaos as pc

NAN = np.nan


@pytest.fixture
def read(tmp_path):
    def read(*texts, **options):
        paths = [tmp_path / f"run{index}.csv" for index in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text, "utf-8")
        return pc.read_trajectories(paths, **options)

    return read


@pytest.mark.parametrize(
    ("heading", "name", "size"),
    [
        ("Tau", "Tau", 1),
        ("Torque (N·m)", "Torque", 1),
        ("torque [mN m]", "torque", 1e-3),
        ("torque_Ncm", "torque", 1e-2),
        ("torque (oz-in)", "torque", 7.06155e-3),
        ("torque (kgf.cm)", "torque", 0.0980665),
        ("force x (kN)", "force x", 1e3),
        ("F/lbf", "F", 4.44822),
        ("motor_a", "motor_a", 1),
        ("current (mA)", "current", 1e-3),
        ("ax (g)", "ax", 9.80665),
        ("base (cm/s²)", "base", 1e-2),
    ],
)
def test_an_input_comes_in_si_units_under_its_name(read, heading, name, size):
    data = read(f"t,{heading},x,y\n0.5,2,1,-2\n1.5,-3,3,-4\n", input=heading)
    np.testing.assert_allclose(data["input"].sel(actuator=name), [[2 * size, -3 * size]], 1e-5)
    np.testing.assert_array_equal(data["position"][0, :, 0], [[1, -2], [3, -4]])


def test_units_may_stand_in_a_row_of_their_own(read):
    data = read("t;theta;F;u\ns;rad;kN;mV\n0,5;0;1,5;2\n1;0;2;3\n", input=["u", "f"], lengths=1)
    np.testing.assert_allclose(data["input"][0], [[0.002, 1500], [0.003, 2000]])


@pytest.mark.parametrize("heading", ["tau_g", "PWM (%)", "pivot (mm)"])
def test_an_unclear_unit_is_not_converted(read, heading):
    with pytest.warns(UserWarning, match="read as it stands"):
        data = read(f"t,x,y,{heading}\n0.5,1,-2,7\n", input=3)
    assert data["input"].sel(actuator=heading).item() == 7


def test_without_a_header_the_inputs_are_not_taken_for_positions(read):
    data = read("0.5,7,1,-2,8\n1.5,9,3,-4,10\n", time=0, input=[4, 1])
    np.testing.assert_array_equal(data["input"][0], [[8, 7], [10, 9]])
    np.testing.assert_array_equal(data["position"][0, :, 0], [[1, -2], [3, -4]])


def test_inputs_stay_with_their_rows(read):
    first = "t,x,y,u\n0.5,1,-2,1\n,,,\n1,,,2\n# pause\n1.5,3,-4,3\n2,3,-4,\n"
    data = read(first, "U,t,x,y\n4,0.5,,\n5,0.75,1,-2\n", input="u")
    np.testing.assert_array_equal(data["time"], [[0.5, 1, 1.5, 2], [0.5, 0.75, NAN, NAN]])
    np.testing.assert_array_equal(data["input"][..., 0], [[1, 2, 3, NAN], [4, 5, NAN, NAN]])
    np.testing.assert_array_equal(data["position"][..., 0, 0], [[1, NAN, 3, 3], [NAN, 1, NAN, NAN]])


@pytest.mark.parametrize(
    ("rows", "input", "message"),
    [
        ("1,1,-2,\n1.5,1,-2,1", "u", r"run0.csv: line 3 has no input in column 'u'"),
        ("1,,,n/a\n1.5,1,-2,1", "u", "line 3 has no input in column 'u'"),
        ("1,1,-2,off", "u", "line 3, column 'u', holds 'off'"),
        ("1,1,-2,inf", "u", "line 3, column 'u', holds 'inf'"),
        (",,,2\n1,1,-2,1", "u", "line 3 has no time"),
        ("1,1,-2,1", "tau", "no columns 'tau'"),
        ("1,1,-2,1", ["u", 3], "used twice"),
        ("1,1,-2,1", "t", "used twice"),
        ("1,1,-2,1", [], "empty list"),
    ],
)
def test_bad_inputs_are_refused_with_their_place(read, rows, input, message):
    with pytest.raises(ValueError, match=message):
        read(f"t,x,y,u\n0.5,1,-2,1\n{rows}\n", input=input)


def test_a_number_that_means_another_column_in_another_file_is_noticed(read):
    with pytest.warns(UserWarning, match=r"\['u'\] in .*run0.csv, but \['load'\] in .*run1.csv"):
        read("t,x,y,u\n0.5,1,-2,1\n", "t,x,y,load,u\n0.5,1,-2,0,1\n", input=3)


@pytest.mark.parametrize(
    ("heading", "hinted"), [("tau_1", True), ("M (Nm)", True), ("note", False)]
)
def test_an_unused_torque_is_pointed_out(read, heading, hinted):
    assert ("input=" in read(f"t,x,y,{heading}\n0.5,1,-2,1\n").attrs["reading"]) == hinted


def test_letters_that_are_units_still_name_points(read):
    data = read("t,x_a,y_a,x_n,y_n\n0.5,1,-2,3,-4\n")
    np.testing.assert_array_equal(data["position"][0, 0], [[1, -2], [3, -4]])
