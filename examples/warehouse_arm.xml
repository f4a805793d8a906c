<!-- A seven-link arm of 18 kg with a parallel gripper. At zero it points straight up. -->
<mujoco model="warehouse arm">
  <compiler angle="radian"/>
  <option timestep="0.004"/>
  <default>
    <default class="arm">
      <geom type="capsule" size="0.055" rgba="0.95 0.55 0.1 1"/>
      <joint axis="0 0 1" range="-6.3 6.3" armature="0.1" damping="1"/>
      <position kp="6000" kv="400" forcerange="-200 200"/>
      <default class="bend">
        <joint axis="0 1 0" range="-2.6 2.6"/>
      </default>
      <default class="wrist">
        <position kp="1000" kv="20" forcerange="-40 40"/>
      </default>
      <default class="finger">
        <geom type="box" size="0.015 0.005 0.03" pos="0 0 0.03" mass="0.1" friction="1.5" rgba="0.2 0.2 0.2 1"/>
        <joint type="slide" range="0 0.05" armature="0.5" damping="5"/>
      </default>
    </default>
  </default>
  <worldbody>
    <body name="base" childclass="arm">
      <geom type="box" size="0.09 0.09 0.04" pos="0 0 0.04" rgba="0.2 0.2 0.2 1"/>
      <body name="link1" pos="0 0 0.15">
        <joint name="joint1"/>
        <geom fromto="0 0 0 0 0 0.12" mass="4"/>
        <body name="link2" pos="0 0 0.19">
          <joint name="joint2" class="bend"/>
          <geom fromto="0 0 0 0 0 0.14" mass="4"/>
          <body name="link3" pos="0 0 0.21">
            <joint name="joint3"/>
            <geom fromto="0 0 0 0 0 0.1" mass="3"/>
            <body name="link4" pos="0 0 0.21">
              <joint name="joint4" class="bend"/>
              <geom fromto="0 0 0 0 0 0.13" mass="2.7"/>
              <body name="link5" pos="0 0 0.2">
                <joint name="joint5"/>
                <geom fromto="0 0 0 0 0 0.1" size="0.045" mass="1.7"/>
                <body name="link6" pos="0 0 0.2">
                  <joint name="joint6" class="bend"/>
                  <geom fromto="0 0 0 0 0 0.05" size="0.045" mass="1.6"/>
                  <body name="hand" pos="0 0 0.12">
                    <joint name="joint7"/>
                    <geom type="box" size="0.03 0.065 0.02" mass="0.8"/>
                    <site name="grip" pos="0 0 0.07"/>
                    <body name="left finger" pos="0 0.006 0.02" childclass="finger">
                      <joint name="left" axis="0 1 0"/>
                      <geom/>
                    </body>
                    <body name="right finger" pos="0 -0.006 0.02" childclass="finger">
                      <joint name="right" axis="0 -1 0"/>
                      <geom/>
                    </body>
                  </body>
                </body>
              </body>
            </body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <tendon>
    <fixed name="opening">
      <joint joint="left" coef="0.5"/>
      <joint joint="right" coef="0.5"/>
    </fixed>
  </tendon>
  <equality>
    <joint joint1="left" joint2="right"/>
  </equality>
  <actuator>
    <position name="joint1" joint="joint1" class="arm"/>
    <position name="joint2" joint="joint2" class="arm"/>
    <position name="joint3" joint="joint3" class="wrist"/>
    <position name="joint4" joint="joint4" class="arm" kv="150"/>
    <position name="joint5" joint="joint5" class="wrist"/>
    <position name="joint6" joint="joint6" class="wrist"/>
    <position name="joint7" joint="joint7" class="wrist"/>
    <position name="gripper" tendon="opening" kp="2000" kv="80" ctrlrange="0 0.05" forcerange="-30 30"/>
  </actuator>
</mujoco>
