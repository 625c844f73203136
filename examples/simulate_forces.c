// Moves atoms under the force field that `simulate_forces.py` builds, by Verlet's method. Their
// first positions come from the standard input, three numbers for each.

#include <stdio.h>

#include "field.h"

static float positions[FIELD_IN_POSITIONS_ELEMENTS];
static float velocities[FIELD_IN_POSITIONS_ELEMENTS];
static float forces[FIELD_OUT_FORCES_ELEMENTS];

int main(void) {
  int count = 0;
  while (count < FIELD_IN_POSITIONS_ELEMENTS && scanf("%f", &positions[count]) == 1) ++count;
  if (count % 3 != 0 || scanf(" %*c") != EOF) {
    fprintf(stderr, "it takes three numbers for each of up to %d atoms\n", FIELD_DIM_ATOMS_MAX);
    return 2;
  }

  field_context* context;
  const field_status status = field_create(&context, 1);
  if (status != FIELD_SUCCESS) {
    fprintf(stderr, "%s\n", field_status_text(status));
    return 1;
  }

  const float tick = 0.002f;
  for (int step = 0; step <= 1000; ++step) {
    float potential;
    if (field_run(context, count / 3, positions, &potential, forces) != FIELD_SUCCESS) {
      fprintf(stderr, "%s\n", field_message(context));
      return 1;
    }
    float kinetic = 0;
    for (int index = 0; index < count; ++index) {
      if (step > 0) velocities[index] += tick / 2 * forces[index];
      kinetic += velocities[index] * velocities[index] / 2;
      velocities[index] += tick / 2 * forces[index];
      positions[index] += tick * velocities[index];
    }
    // The total stays the same only if the forces are the derivative of the energy.
    if (step % 250 == 0)
      printf("step %4d: potential %.3f, total %.3f\n", step, potential, potential + kinetic);
  }
  field_destroy(context);
  return 0;
}
