import { execFileSync, spawnSync } from "node:child_process";
import { mkdirSync, mkdtempSync, rmSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { afterAll, beforeAll, describe, it, onTestFinished } from "vitest";
import { until } from "../../src/testing/conformance/rig.ts";
import { Child } from "../support/child.ts";
import type { Plan, Report } from "./instance.ts";

/** 0.1.0. */
const COMMIT = "ce72515";

export const CURRENT = fileURLToPath(new URL("../..", import.meta.url));

/** A suite that gets the folder of the released source. That is inside this checkout, to share its node_modules. */
export function describeRelease(name: string, suite: (released: () => string) => void) {
  if (spawnSync("git", ["cat-file", "-e", `${COMMIT}^{commit}`], { cwd: CURRENT }).status !== 0) {
    const title = `${name}: commit ${COMMIT} is not in this checkout's history; run git fetch --unshallow`;
    process.stderr.write(`SKIPPED ${title}\n`);
    return it.skip(title);
  }
  describe(name, () => {
    let folder: string;
    beforeAll(() => {
      mkdirSync(join(CURRENT, ".scratch"), { recursive: true });
      folder = mkdtempSync(join(CURRENT, ".scratch", "released-"));
      const input = execFileSync("git", ["archive", COMMIT, "src", "package.json"], { cwd: CURRENT, maxBuffer: 1e8 });
      execFileSync("tar", ["-xf", "-"], { cwd: folder, input });
    });
    afterAll(() => rmSync(folder, { recursive: true, force: true }));
    suite(() => folder);
  });
}

export async function urlOf(launching: Promise<{ url: string; dispose(): Promise<void> }>) {
  const server = await launching;
  onTestFinished(() => server.dispose());
  return server.url;
}

export class Instance extends Child<Report> {
  readonly name: string;

  constructor(plan: Plan) {
    super(new URL("./instance.ts", import.meta.url), plan);
    this.name = plan.name;
  }

  said(what: Report["what"]) {
    return this.reports.filter((report) => report.what === what);
  }

  until(condition: () => unknown) {
    const describe = () => [this.name, this.exit, this.stderr, this.reports.slice(-5)];
    return until(() => {
      if (this.exit !== undefined) throw new Error(`${this.name} has ended: ${this.stderr}`);
      return condition();
    }, describe);
  }
}
