"""Lists every tuned constant, with its unit and reason.

A *width* is the smallest extent of the smaller body of a pair.
"""

FAR = 1e9  # m; beyond any scene, and finite so that arithmetic on it stays finite
KEPT_PROGRAMS = 16  # cached programs that call user functions; bounds the memory if every call passes a new lambda

# Collision
POINTS = 4  # contact points per manifold
FAT_MARGIN = 0.1  # widths added around a fat AABB, so that a jittering body does not query the BVH again
FAT_STEPS = 6  # steps of travel that a fat AABB allows for
NEAR_MARGIN = 0.05  # widths; the speculative margin, so that a push within the step cannot drive a pair through
NEAR_MOST = 4e-3  # m; the cap on that margin, since a wider one only adds idle rows
TOUCH_MARGIN = 0.004  # widths; a pair that ends the step this close touches, and so joins an island
TOUCH_MOST = 1e-3  # m
RECYCLE_MOTION = 0.02  # widths of relative motion after which a manifold is computed anew
FEATURE_MARGIN = 0.005  # widths by which one SAT axis must beat another, so that rounding cannot flip them
PAIRS_PER_BODY = 20  # default capacity; a solid block of cubes needs 14, and small dice that splash on a floor 18
BACKLOG = 10  # overflow pairs that can wait, per row of the pair table
TRIANGLES = 6  # mesh triangles that one shape can touch at once; a box in a corner needs three
ADVANCES = 16  # CCD iterations per step; each rebuilds the manifold nearer to the time of impact
TURN_MOST = 0.5  # rad; the largest rotation over which a manifold is extrapolated
UPRIGHT = 0.01  # rad; a round face that is tilted by less lies flat, and does not roll on its rim
SWIFT = 0.2  # widths of travel in a step, beyond which a body's centre might pass a surface
SEAM_ALIKE = 0.99999  # cosine; contacts of one shape with obstacles are coplanar if their normals agree this well
SEAM_TILT = 2e-4  # rad by which rounding and sagging may tilt that plane
SEAM_PLANES = 4  # planes that are tried for each shape; a corner has three

# Solver
SUBSTEPS = 4
# A contact is a damped spring, integrated implicitly. These two give it 0.22 times the substep rate, at a damping ratio
# of 17: stiff enough that a tower of 20 cubes does not buckle, and slow enough that a pile does not jitter.
BIAS_RATE = 0.038  # fraction of the penetration that is corrected per substep
IMPULSE_SCALE = 0.02  # fraction of the accumulated impulse that decays per substep
SLENDER = 0.15  # value of n³ g h² / width above which a contact under n bodies gets extra sweeps; 11 cubes of 10 cm
FIRM_SWEEPS = 24  # extra sweeps per substep; they make such a contact about eight times as stiff
FIRM_CHANGE = 0.05  # fraction per step by which a contact's firmness approaches the value that its load calls for
FIRM_RATE = 0.3 * BIAS_RATE  # bias rate of the extra sweeps; any faster, and a tower's sway would not die down
BIAS_SPEED = 2.0  # m/s; the largest depenetration speed
IMPACT_STEPS = 3.0  # steps; an approach is an impact if it exceeds the speed that gravity adds in this time
IMPACT_ACROSS = 0.05  # fraction of that speed that applies to an elastic contact which gravity does not close
IMPACT_LEAST = 1e-4  # m/s; the impact threshold without gravity
IMPACT_SWEEPS = 8  # sweeps in the first wave; an impact must spread through the stack below it
LATER_SWEEPS = 3  # sweeps in each later wave, which a line search completes
IMPACT_SKIN = 4.0  # |gravity| h²; an inelastic impact across gravity leaves this gap, in which the bodies can rock
IMPACT_WAVES = 8  # waves per step; an impact crosses one elastic contact in each, and continues in the next step
LOAD_LEAST = 0.1  # fraction of gravity; a contact that resists more acceleration bears a load
RATTLES = 2  # bounces in a step after which a point counts as caught between two bodies, and stays in every wave
CRUSH_DEPTH = 0.1  # widths; a point that would sink further in the rest of the step gets another wave
MOST_EXTRAPOLATION = 1e5  # largest factor on a wave's impulses; beyond it their effect is lost in rounding
ROUNDING_WORK = 1e-5  # relative tolerance on a wave's work, so that rounding never scales an elastic wave down
ARC_MOST = 0.15  # rad per step; the second-order arc of a point fades beyond this, where it would add energy
WOBBLE_MOST = 2.5  # rad per step; a faster body's precession is slowed, or it could resonate with the step
ENERGY_SLACK = 2e-4  # fraction of its kinetic energy that a body may gain per step from rounding and arc errors
ENERGY_LEAST = 0.1  # further slack per unit mass, in units of (g × substep)²; a stack vibrates with that much
WARM_GROWTH = 2.0  # largest factor by which a step with an impact may raise the next step's warm-start force
NORMAL_ROUNDS = 2  # iterations over a manifold's points per sweep; they cost little beside the gather
# Stacked free bodies get further sweeps, or their forces would lag and make them bounce. Their number grows with the
# fraction b h of a speed that a contact damps in a substep, and reaches this at 0.8.
STACK_SWEEPS = 32
STACKED_LOAD = 1.2  # weights of its body, above which a contact with an obstacle counts as the foot of a stack
ROUNDING_DEPTH = 1e-6  # m; a compliant contact begins this deep, since links that only touch must not rub
LEAST_GIVE = 3e-5  # fraction of a compliant contact's inverse mass, summed over all directions, that its R is at least
COLOURS = 16  # graph colours; the last takes all remaining pairs, and solves them by Jacobi with mass splitting
# An accelerator sweeps so many colours in a static loop, unless there are more. Beside the passes over an articulation,
# which the second number is for, an empty colour costs little.
USUAL_COLOURS = 4, 8

# Sleep
DEEP_OVERLAP = 0.04  # widths; bodies that overlap more are still being pushed apart
STEADY_RATE = 0.2  # 1/s; a quiet body's velocity may change by this fraction of the linear threshold per second
STEADY_WINDOW = (0.05, 0.5)  # s; the sleep time is clamped to this range for that test
DRIFT_RATE = 2e-4  # fraction of `linear * time` that a body may drift in the second half of `time`; 5 µm by default
HELD_DRIFT = (1, 3, 6, 12)  # factors on that drift, for a body that friction holds at 0, 1, 2 and more points
SWINGING_DRIFT = (1, 1, 1, 3, 9, 27)  # further factors, by swings begun; the first two may be a slow turning point
EARTH_GRAVITY = 9.81  # m/s²; under weaker gravity, the allowed drift shrinks in proportion
WEAKEST_GRAVITY = 0.02  # fraction of Earth's gravity below which it shrinks no further
GRIP = 0.98  # fraction of the Coulomb limit below which a contact sticks
SUPPORT_SLOPE = 0.1  # a contact whose normal opposes gravity by this cosine supports a body

# Joints
JOINT_RATE = 0.2  # fraction of the position error of a locked axis that is corrected per substep
# A chain's equations are solved directly, regularised by this fraction of each row's own compliance. That bounds the
# stress that rounding causes in redundant rows, and slows only loads that outweigh their links by its inverse.
ROUNDING_SLACK = 1e-6
LOOP_SLACK = 1e-4  # the same for a chain that is held at both ends, and so may have redundant rows
LINK_SLACK = 2e-3  # fraction of a link's compliance that is added in the directions in which it cannot move
# That compliance counts as at least this fraction of a free link's. Otherwise the force of an overlap that the link
# cannot leave would add armature, which would raise the force again, without bound.
LEAST_RESPONSE = 1e-3
COMPLIANT_SLACK = LEAST_GIVE / 4  # the same if all contacts are compliant; more would make their impulses lag
LIMIT_MARGIN = 0.02  # rad; a ball joint this close to its limit turns its axes towards that
TENDON_SLACK = 1e-5  # fraction of a locked tendon's compliance that regularises it, since others may lock it too
MODE_ROUNDS = 12  # the most iterations of the active set of limits, friction and motors in one sweep
RELEASING_ROUNDS = 5  # the first of those, after which an axis may only become stiffer
MODE_TOLERANCE = 1e-4  # rad/s or m/s, and as a fraction of the speed; a smaller violation changes no active set
COMPLIANT_TOLERANCE = MODE_TOLERANCE / 30  # the same for a compliant axis, whose spring multiplies a violation
CATCH_UP_TIME = 0.02  # s; the time constant with which a joint follows a kinematic body that jumped, as in MuJoCo
WHIP_TURN = 0.15  # rad per step, as a root sum of squares over links; in a slower tree, errors of energy cancel
FILE_WHIP_TURN = 1.0  # the same under a file's own integrator, whose errors are kept until it would explode
MOTOR_REST = 5e-4  # rad or m; a motor that would still move further than this keeps its island awake
ACTIVATION_REST = 1e-3  # 1/s; an activation that changes faster keeps its island awake
JOINT_STRAIN = 0.01  # rad or m; a locked axis with a larger error keeps its island awake

# Soft bodies. A *radius* is that of a rope, half the thickness of a cloth, or the skin of a solid.
SOFT_MARGIN = 0.5  # radii; a soft contact this close is solved
SOFT_TOUCH = 0.1  # radii; a soft contact this close joins an island, and depths that differ by less count as equal
IDLE_CLAIM = 0.03  # weight in mass splitting of a soft contact that is not expected to close
SOFT_SINK = 0.5  # radii; the penetration beyond which a soft contact stiffens
SOFT_FIRM_RATE = 0.5  # fraction of any further penetration that is corrected per substep
DRIFT = 0.5  # radii that the two sides of a soft contact may slide before it is recomputed
VISCOUS_FRACTION = (
    0.5  # fraction of the stiffness that is added against changes of strain and relaxes; the internal damping
)
SOLID_MARGIN = 1.5  # factor by which a solid may stiffen under compression
SLOW_BENDING = 0.15  # (rad per substep)²; slower bending is evaluated only once per substep
# With these, a smoothed stiffness is at most 2.64 masses per squared substep, and 2.86 would be unstable.
CHEBYSHEV_DAMPING = 1.0  # the polynomial stays within 1 / cosh of this
CHEBYSHEV_SHORTENING = 1.6  # (substep / time over which the force is averaged)²
CHEBYSHEV_LEAD = 0.2  # substeps ahead, at which forces are evaluated; it damps the fastest vibrations
CHEBYSHEV_REACH = 2.43  # (rad per substep)² for which one round is stable: 2 tanh(damping) / damping × shortening
CHEBYSHEV_ROUNDS = 128  # rounds per substep, at most; the tape of a gradient has room for this many
SPARE_PIECES = 8  # free slots that a scene gets for each soft body that may tear
