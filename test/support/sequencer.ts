import { BaseSequencer, type TestSpecification } from "vitest/node";

/** Files that run a whole suite or build a package. */
const LONG = /\/(conformance|outages|faults|crashes|growth|cluster|pooler|transport|package|behind-\w+)\.test\.ts$/;

/** The quick projects come last, where they fill the gaps. */
function rankOf({ project, moduleId }: TestSpecification) {
  if (!["brokers", "redis", "slow"].includes(project.name)) return 2;
  return LONG.test(moduleId) ? 0 : 1;
}

/** Vitest starts the largest files first, but our longest have a few lines, and would end the run with idle cores. */
export class LongestFirst extends BaseSequencer {
  override async sort(files: TestSpecification[]) {
    return (await super.sort(files)).sort((a, b) => rankOf(a) - rankOf(b));
  }
}
