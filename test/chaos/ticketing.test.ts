import { execFile } from "node:child_process";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { expect, it } from "vitest";
import { postgresPath } from "../support/postgres-server.ts";
import { describeWith } from "../support/requires.ts";

const inChaos = (path: string) => fileURLToPath(new URL(`../../chaos/${path}`, import.meta.url));

function ticketing(args: string) {
  const env = { ...process.env, TSX_TSCONFIG_PATH: inChaos("tsconfig.json") };
  const program = ["--import=tsx", inChaos("ticketing/main.ts"), ...args.split(" ")];
  return promisify(execFile)(process.execPath, program, { env, timeout: 110_000 }).catch((error) => error);
}

describeWith("postgres", postgresPath, "the ticketing example", () => {
  it("ends each order paid or cancelled, through a kill and a database crash", async () => {
    const { stdout, stderr } = await ticketing("--transport eventstore --orders 150 --kills 1");
    expect(stdout, stderr).toMatch(/^PASSED on eventstore: 150 orders/m);
    expect(stdout).toMatch(/\d {2}reserved cancelled$/m);
  });
});
