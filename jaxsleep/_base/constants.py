"""Every tuned number, with its unit and reason. A *width* is the smallest extent of the smaller body of a pair."""

FAR = 1e9  # m; beyond any scene, and finite so that arithmetic on it stays finite
KEPT_PROGRAMS = 16  # that call a user's functions; a loop that passes a new lambda each time must not fill the memory

# Collision
POINTS = 4  # per manifold
FAT_MARGIN = 0.1  # widths added around a bounding box, so that a jittering body does not search again
FAT_STEPS = 6  # steps of travel that an enlarged bounding box allows for
NEAR_MARGIN = 0.05  # widths; a pair this close is solved, so that a push within the step cannot drive it through
NEAR_MOST = 4e-3  # m; the cap on that, since a wider margin only adds idle rows
TOUCH_MARGIN = 0.004  # widths; a pair that ends the step this close touches, and so joins an island
TOUCH_MOST = 1e-3  # m
RECYCLE_MOTION = 0.02  # widths of relative motion after which a manifold is computed anew
FEATURE_MARGIN = 0.005  # widths by which one separating axis must beat another, so that rounding cannot flip them
PAIRS_PER_BODY = 20  # default capacity; a solid block of cubes needs 14, and small dice that splash on a floor 18
BACKLOG = 10  # pairs that can wait for each row of the pair table
TRIANGLES = 6  # of a mesh that one shape can touch at once; a box in a corner needs three
ADVANCES = 16  # times that a manifold may be made in one step, each nearer to the moment of an impact
TURN_MOST = 0.5  # rad; a manifold foresees no more of a turn than this
UPRIGHT = 0.01  # rad; a round face that is tilted by less lies flat, and does not roll on its rim
SWIFT = 0.2  # widths of travel in a step, beyond which a body's centre might pass a surface
SEAM_ALIKE = 0.99999  # cosine; contacts of one shape with obstacles whose normals are this alike lie in one plane
SEAM_TILT = 2e-4  # rad by which rounding and sagging may tilt that plane
SEAM_PLANES = 4  # that are tried for each shape; a corner has three

# Solver
SUBSTEPS = 4
# A contact is a damped spring, integrated implicitly. These two give it 0.22 times the substep rate, at a damping ratio
# of 17: stiff enough that a tower of 20 cubes does not buckle, and slow enough that a pile does not jitter.
BIAS_RATE = 0.038  # of an overlap, pushed out per substep
IMPULSE_SCALE = 0.02  # of an impulse, forgotten per substep
SLENDER = 0.15  # of n³ g h² / width, from which a contact under n bodies gets further sweeps; 11 cubes of 10 cm
FIRM_SWEEPS = 24  # in each substep; they make such a contact about eight times as stiff
FIRM_CHANGE = 0.05  # of the way to the firmness that its load asks for, which a contact goes in each step
FIRM_RATE = 0.3 * BIAS_RATE  # any faster, and the sway of a tower would not die down
BIAS_SPEED = 2.0  # m/s; the fastest that overlapping bodies are pushed apart
IMPACT_STEPS = 3.0  # an approach is an impact if it beats the speed that gravity adds in this many steps
IMPACT_ACROSS = 0.05  # of that speed, for an elastic contact that gravity does not close
IMPACT_LEAST = 1e-4  # m/s; the same without gravity
IMPACT_SWEEPS = 8  # in the first wave; an impact must spread through the stack below it
LATER_SWEEPS = 3  # in each other wave, which a line search completes
IMPACT_WAVES = 8  # in a step; a blow passes one elastic contact in each, and goes on in the next step
LOAD_LEAST = 0.1  # of gravity; a contact that holds back more acceleration bears a load
RATTLES = 2  # a point that has bounced so often in a step is caught between two bodies, and stays in every wave
CRUSH_DEPTH = 0.1  # widths; a point that would sink further in the rest of the step gets another wave
MOST_EXTRAPOLATION = 1e5  # times a wave's impulses; beyond that their effect is lost in rounding
ROUNDING_WORK = 1e-5  # of the work of a wave, so that rounding never scales an elastic one down
ARC_MOST = 0.15  # rad per step; the second-order arc of a point fades beyond this, where it would add energy
WOBBLE_MOST = 2.5  # rad per step; a faster body wobbles more slowly than it should, or it could resonate with the step
ENERGY_SLACK = 2e-4  # of its kinetic energy, that a body may gain in a step by rounding and by the arcs' errors
ENERGY_LEAST = 0.1  # times the square of the speed that gravity adds in a substep, per unit mass; stacks ring so much
WARM_GROWTH = 2.0  # the most by which a step with an impact may multiply the force that warm starts the next
NORMAL_ROUNDS = 2  # passes over a manifold's points per sweep; they cost little beside the gather
COLOURS = 16  # the last one takes all the rest, and shares each body's mass among them

# Sleep
DEEP_OVERLAP = 0.04  # widths; bodies that overlap more are still being pushed apart
STEADY_RATE = 0.2  # 1/s; a quiet body's velocity may change by this share of the linear threshold per second
STEADY_WINDOW = (0.05, 0.5)  # s; the sleep time is clamped to this range for that test
DRIFT_RATE = 2e-4  # of `linear` times `time`, that a body may drift in the second half of that time; 5 µm by default
HELD_DRIFT = (1, 3, 6, 12)  # times as much, for one that friction holds at no point, and at one, two and more
SWINGING_DRIFT = (1, 1, 1, 3, 9, 27)  # times that, by the swings that it has begun; two may be a slow turning point
EARTH_GRAVITY = 9.81  # m/s²; under less, a body may drift less in proportion
WEAKEST_GRAVITY = 0.02  # of that, at which the proportion ends
GRIP = 0.98  # of the limit of friction; a contact with less does not slip
SUPPORT_SLOPE = 0.1  # a contact whose normal opposes gravity by this cosine supports a body

# Joints
JOINT_RATE = 0.2  # of the error of a locked axis, corrected per substep
# A path's equations are solved directly, with this share of each one's own compliance added. It bounds the stress that
# rounding causes in redundant rows, and slows only loads that are heavier than their links by its inverse.
ROUNDING_SLACK = 1e-6
LOOP_SLACK = 1e-4  # for a path that is held at both ends, and so may have such rows
LINK_SLACK = 2e-3  # of a link's compliance, given to the directions in which it cannot move
LIMIT_MARGIN = 0.02  # rad or m; axes this close to a limit share the work of a sweep
MOTOR_REST = 5e-4  # rad or m; a motor that would still move further than this keeps its island awake
JOINT_STRAIN = 0.01  # rad or m; so does a locked axis that is off by more

# Soft bodies. A *radius* is that of a rope, half the thickness of a cloth, or the skin of a solid.
SOFT_MARGIN = 0.5  # radii; a touch this close is solved
SOFT_TOUCH = 0.1  # radii; one this close joins an island, and points that differ by less are equally deep
IDLE_CLAIM = 0.03  # on the masses that touches share, of one that is not expected to close
SOFT_SINK = 0.5  # radii; a touch that has sunk so far gives no further
SOFT_FIRM_RATE = 0.5  # of any further depth, pushed out per substep
DRIFT = 0.5  # radii that the sides of a touch may slide before it is found anew
FLEETING = 0.5  # of the stiffness is added against quick changes of strain, and fades; that is the internal damping
SOLID_MARGIN = 1.5  # by which a solid may stiffen as it is squeezed
SLOW_BENDING = 0.15  # squared radians per substep; slower bending is evaluated once in each
# With these, a smoothed stiffness is at most 2.64 masses per squared substep, and 2.86 would be unstable.
CHEBYSHEV_DAMPING = 1.0  # the polynomial stays within 1 / cosh of this
CHEBYSHEV_SHORTENING = 1.6  # the squared substep over the squared time that the force is averaged for
CHEBYSHEV_LEAD = 0.2  # substeps ahead, at which forces are evaluated; it damps the fastest vibrations
CHEBYSHEV_REACH = 2.43  # squared radians per substep that one round bears: 2 tanh(damping) / damping × shortening
CHEBYSHEV_ROUNDS = 128  # in a substep, at most; a gradient keeps room for as many
SPARE_PIECES = 8  # free slots that a scene gets for each soft body that may tear
