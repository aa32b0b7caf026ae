// Gives each project a colour, which is the same on every page.

const FIRST_HUE_DEGREES = 255;

/** The golden angle, which keeps the hues of neighbouring projects far apart. */
const HUE_STEP_DEGREES = 137.5;

const LIGHTNESSES = [0.62, 0.72, 0.66, 0.78];

/** The colour of anything that is not a project which the user can see. */
export const OTHER_COLOUR = "var(--other)";

/** @typedef {(projectName: string | null) => string} ColourOf */

/**
 * Returns a function from a project's name to its CSS colour.
 * @param {Bus.ProjectView[]} projects
 * @returns {ColourOf}
 */
export function projectColours(projects) {
  const colours = new Map(projects.map((project, index) => [project.name, nthColour(index)]));
  return (projectName) => colours.get(projectName ?? "") ?? OTHER_COLOUR;
}

/** @param {number} index */
function nthColour(index) {
  const lightness = LIGHTNESSES[index % LIGHTNESSES.length];
  const hue = FIRST_HUE_DEGREES + index * HUE_STEP_DEGREES;
  return `oklch(${lightness} 0.14 ${hue})`;
}
