import { execFile } from "node:child_process";
import { promisify } from "node:util";
import { afterAll, beforeAll, describe, expect, it } from "vitest";
import { itServesOperators } from "../cli/on-broker.ts";
import { root } from "../docs/pages.ts";
import { RedisServer } from "../support/redis-server.ts";

/** They need the package to be built. */
export function toolCases() {
  let server: RedisServer;
  beforeAll(async () => {
    server = await RedisServer.launch();
  });
  afterAll(() => server.dispose());

  describe("the command", () =>
    describe("in turn", { concurrent: false }, () =>
      itServesOperators(
        () => server.url,
        async () => (await server.call<string[]>("KEYS", "*")).sort(),
      ),
    ));

  it("the demo keeps every ticket in order through a SIGKILL, on a server with no append-only file", async ({
    signal,
  }) => {
    await using stock = await RedisServer.launch(["appendonly no"]);
    const args = ["--import", "tsx", "examples/demo/main.ts", "--url", stock.url];
    const { stdout } = await promisify(execFile)(process.execPath, args, { cwd: root, signal });
    expect(stdout).toMatch(/is killed with SIGKILL.*orders: 1200\/1200 saved.*OK: every ticket/s);
    expect(await stock.call("DBSIZE")).toBe(0);
  });
}
