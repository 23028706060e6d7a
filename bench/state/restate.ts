import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { Agent, request } from "node:http";
import { createServer } from "node:http2";
import { createRequire } from "node:module";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { json } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { freePort } from "../../test/support/programs.ts";
import type { Payload } from "../contender.ts";
import type { Open } from "./counters.ts";

const PROGRAM = `@restatedev/restate-server-${process.platform}-${process.arch}/bin/restate-server`;

const agent = new Agent({ keepAlive: true });

/** Its SDK's client uses `fetch`, which would take more of the cores from its server. */
function post<Answer>(port: number, path: string, body: unknown) {
  const options = {
    host: "127.0.0.1",
    port,
    path,
    agent,
    method: "POST",
    headers: { "content-type": "application/json" },
  };
  return new Promise<Answer>((resolve, reject) => {
    request(options, (response) => {
      const isOk = Number(response.statusCode) < 300;
      json(response).then(
        (answer) => (isOk ? resolve(answer as Answer) : reject(new Error(JSON.stringify(answer)))),
        reject,
      );
    })
      .on("error", reject)
      .end(JSON.stringify(body));
  });
}

async function launch(partitions: number) {
  const folder = mkdtempSync(join(tmpdir(), "lanebus-restate-"));
  const [ingress, admin, fabric] = [await freePort(), await freePort(), await freePort()];
  const env = {
    RESTATE_DISABLE_TELEMETRY: "true",
    RESTATE_LOG_FILTER: "error,octocrab=off",
    RESTATE_LISTEN_MODE: "tcp",
    RESTATE_BIND_IP: "127.0.0.1",
    RESTATE_ADVERTISED_HOST: "127.0.0.1",
    RESTATE_BIND_PORT: String(fabric),
    RESTATE_INGRESS__BIND_ADDRESS: `127.0.0.1:${ingress}`,
    RESTATE_ADMIN__BIND_ADDRESS: `127.0.0.1:${admin}`,
    RESTATE_DEFAULT_NUM_PARTITIONS: String(partitions),
  };
  const program = createRequire(import.meta.url).resolve(PROGRAM);
  const child = spawn(program, ["--no-logo"], { cwd: folder, env, stdio: ["ignore", 2, 2] });
  const kill = () => child.kill("SIGKILL");
  process.once("exit", kill);
  async function dispose() {
    kill();
    await once(child, "exit");
    rmSync(folder, { recursive: true });
  }
  return { ingress, admin, dispose };
}

async function whenReady(call: () => Promise<unknown>) {
  for (let tries = 1; ; tries++, await sleep(200)) {
    try {
      return await call();
    } catch (error) {
      if (tries === 150) throw error;
    }
  }
}

/** A virtual object, to which each event is sent one way. The server syncs its log to disk, as it does by default. */
export function restateWith(partitions: number): Open {
  return async (onApplied) => {
    process.env.RESTATE_LOGGING = "ERROR";
    const restate = await import("@restatedev/restate-sdk");
    const counter = restate.object({
      name: "counter",
      handlers: {
        async add(ctx, payload: Payload) {
          ctx.set("count", ((await ctx.get<number>("count")) ?? 0) + 1);
          onApplied(payload);
        },
        read: (ctx) => ctx.get<number>("count"),
      },
      // By default it would also keep each journal for a day.
      options: { journalRetention: 0 },
    });
    const port = await freePort();
    const endpoint = createServer(restate.createEndpointHandler({ services: [counter] })).listen(port, "127.0.0.1");
    const { ingress, admin, dispose } = await launch(partitions);
    const read = (key: string) => post<number>(ingress, `/counter/${key}/read`, {});
    await whenReady(() => post(admin, "/deployments", { uri: `http://127.0.0.1:${port}` }));
    await whenReady(() => read("none"));
    return {
      publish: (payload) => post(ingress, `/counter/${payload.key}/add/send`, payload),
      read,
      close: () => dispose().then(() => endpoint.close()),
    };
  };
}
