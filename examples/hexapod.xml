<!-- A 2 kg hexapod on hobby servos. Train it with: surefoot train ppo examples/hexapod.xml -->
<mujoco model="hexapod">
  <default>
    <joint armature="0.003" damping="0.02"/>
    <motor ctrlrange="-2.5 2.5"/>
    <geom rgba="0.2 0.2 0.22 1"/>
    <default class="coxa">
      <joint axis="0 0 1" range="-50 50"/>
      <geom type="capsule" size="0.016" fromto="0 0 0 0.05 0 0" mass="0.07"/>
    </default>
    <default class="femur">
      <joint axis="0 1 0" range="-80 80"/>
      <geom type="capsule" size="0.012" fromto="0 0 0 0.09 0 0" mass="0.08" rgba="0.85 0.5 0.1 1"/>
    </default>
    <default class="tibia">
      <joint axis="0 1 0" range="0 150"/>
      <geom type="capsule" size="0.008" fromto="0 0 0 0.14 0 0" mass="0.03"/>
    </default>
  </default>
  <worldbody>
    <body name="body" pos="0 0 0.2">
      <freejoint/>
      <geom type="box" size="0.12 0.06 0.02" mass="0.92" rgba="0.85 0.5 0.1 1"/>
      <body pos="0.12 0.06 0" euler="0 0 50" childclass="coxa">
        <joint name="front_left_coxa"/><geom/>
        <body pos="0.05 0 0" childclass="femur">
          <joint name="front_left_femur"/><geom/>
          <body name="front_left" pos="0.09 0 0" childclass="tibia"><joint name="front_left_tibia"/><geom/></body>
        </body>
      </body>
      <body pos="0.12 -0.06 0" euler="0 0 -50" childclass="coxa">
        <joint name="front_right_coxa"/><geom/>
        <body pos="0.05 0 0" childclass="femur">
          <joint name="front_right_femur"/><geom/>
          <body name="front_right" pos="0.09 0 0" childclass="tibia"><joint name="front_right_tibia"/><geom/></body>
        </body>
      </body>
      <body pos="0 0.08 0" euler="0 0 90" childclass="coxa">
        <joint name="middle_left_coxa"/><geom/>
        <body pos="0.05 0 0" childclass="femur">
          <joint name="middle_left_femur"/><geom/>
          <body name="middle_left" pos="0.09 0 0" childclass="tibia"><joint name="middle_left_tibia"/><geom/></body>
        </body>
      </body>
      <body pos="0 -0.08 0" euler="0 0 -90" childclass="coxa">
        <joint name="middle_right_coxa"/><geom/>
        <body pos="0.05 0 0" childclass="femur">
          <joint name="middle_right_femur"/><geom/>
          <body name="middle_right" pos="0.09 0 0" childclass="tibia"><joint name="middle_right_tibia"/><geom/></body>
        </body>
      </body>
      <body pos="-0.12 0.06 0" euler="0 0 130" childclass="coxa">
        <joint name="hind_left_coxa"/><geom/>
        <body pos="0.05 0 0" childclass="femur">
          <joint name="hind_left_femur"/><geom/>
          <body name="hind_left" pos="0.09 0 0" childclass="tibia"><joint name="hind_left_tibia"/><geom/></body>
        </body>
      </body>
      <body pos="-0.12 -0.06 0" euler="0 0 -130" childclass="coxa">
        <joint name="hind_right_coxa"/><geom/>
        <body pos="0.05 0 0" childclass="femur">
          <joint name="hind_right_femur"/><geom/>
          <body name="hind_right" pos="0.09 0 0" childclass="tibia"><joint name="hind_right_tibia"/><geom/></body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="front_left_coxa"/>
    <motor joint="front_left_femur"/>
    <motor joint="front_left_tibia"/>
    <motor joint="front_right_coxa"/>
    <motor joint="front_right_femur"/>
    <motor joint="front_right_tibia"/>
    <motor joint="middle_left_coxa"/>
    <motor joint="middle_left_femur"/>
    <motor joint="middle_left_tibia"/>
    <motor joint="middle_right_coxa"/>
    <motor joint="middle_right_femur"/>
    <motor joint="middle_right_tibia"/>
    <motor joint="hind_left_coxa"/>
    <motor joint="hind_left_femur"/>
    <motor joint="hind_left_tibia"/>
    <motor joint="hind_right_coxa"/>
    <motor joint="hind_right_femur"/>
    <motor joint="hind_right_tibia"/>
  </actuator>
</mujoco>
