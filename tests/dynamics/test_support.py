"""What `simd` lacks is refused by its name, and `auto` then takes `native`."""

import pytest
from rail import rail

import surefoot as sf

pytestmark = pytest.mark.takes_simd

SECOND = (
    '<body name="b" pos="1 0 0"><joint name="y" {}/><geom size="0.1" {}/><site name="s"/></body>'
)
FEATURES = {
    "delays": {"actuators": '<motor joint="x" delay="0.02" nsample="4"/>'},
    "the actuator_dyntype muscle": {"actuators": '<muscle joint="x" lengthrange="0 2"/>'},
    "an actuator's own damping or armature": {"actuators": '<motor joint="x" armature="1"/>'},
    "an actuator's refsite": {
        "bodies": SECOND.format("", ""),
        "actuators": '<motor site="imu" refsite="s"/>',
    },
    "a servo on a ball joint": {
        "bodies": SECOND.format('type="ball"', ""),
        "actuators": '<position joint="y"/>',
    },
    "nonlinear springs": {"bodies": SECOND.format('stiffness="1 2 3"', "")},
    "the eq_type connect": {
        "bodies": SECOND.format("", ""),
        "more": '<equality><connect site1="imu" site2="s"/></equality>',
    },
    "tendons through a site": {
        "bodies": SECOND.format("", ""),
        "more": '<tendon><spatial><site site="imu"/><site site="s"/></spatial></tendon>',
    },
    "the integrator implicit": {"more": '<option integrator="implicit"/>'},
    "noslip_iterations": {"more": '<option noslip_iterations="2"/>'},
    "the CG solver with under 50 iterations": {"more": '<option solver="CG" iterations="6"/>'},
    "the Newton solver with under 5 iterations": {"more": '<option iterations="1"/>'},
    "a fluid under implicitfast": {"more": '<option integrator="implicitfast" density="1"/>'},
    "the disabled flag spring": {"flags": '<flag spring="disable"/>'},
    "the enabled flag override": {"flags": '<flag override="enable"/>'},
    "a rangefinder sensor": {
        "sensors": '<rangefinder site="imu"/>',
        "observe": lambda self, sim, memory: sim.sensordata,
    },
    "sim.cacc": {"observe": lambda self, sim, memory: sim.cacc[:, 1]},
}


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_that_simd_lacks(feature, capsys):
    with pytest.raises(sf.ConfigError, match=f"not support {feature}, which Rail needs. Use"):
        sf.make(rail(**FEATURES[feature]), engine="simd")
    assert sf.make(rail(**FEATURES[feature])).engine == "native"
    assert feature in capsys.readouterr().err


def test_a_sensor_that_the_task_does_not_read_is_no_obstacle():
    assert sf.make(rail(sensors='<rangefinder site="imu"/>')).engine == "simd"
