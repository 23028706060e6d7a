import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { findProgram, freePort } from "./programs.ts";

export const natsServerPath = process.env.NATS_SERVER ?? findProgram("nats-server");

/** A `nats-server` with JetStream, on loopback, in a folder of its own. */
export class NatsServer {
  readonly port: number;
  readonly monitorPort: number;
  readonly url: string;
  /** The end of what it has printed since it last started. */
  log = "";
  readonly #folder = mkdtempSync(join(tmpdir(), "lanebus-nats-"));
  #process: ChildProcess | undefined;

  constructor(port: number, monitorPort: number) {
    this.port = port;
    this.monitorPort = monitorPort;
    this.url = `nats://127.0.0.1:${port}`;
  }

  static async launch(config?: string, jetstream?: string | false) {
    const server = new NatsServer(await freePort(), await freePort());
    server.configure(config, jetstream);
    await server.start();
    return server;
  }

  /** For the next start. `config` is added to the configuration file, and `jetstream` to that block of it. */
  configure(config = "", jetstream: string | false = "") {
    const lines = [`listen: "127.0.0.1:${this.port}"`, `http: "127.0.0.1:${this.monitorPort}"`, config];
    if (jetstream !== false) lines.push(`jetstream { store_dir: ${JSON.stringify(this.#folder)}\n${jetstream}\n}`);
    writeFileSync(join(this.#folder, "nats.conf"), `${lines.join("\n")}\n`);
  }

  /** A page of the monitoring endpoint, such as "connz". */
  async monitor<Page>(page: string) {
    return (await (await fetch(`http://127.0.0.1:${this.monitorPort}/${page}`)).json()) as Page;
  }

  /** While it is stopped. */
  loseData() {
    rmSync(join(this.#folder, "jetstream"), { recursive: true });
  }

  async start() {
    const child = spawn(natsServerPath as string, ["-c", join(this.#folder, "nats.conf")], {
      stdio: ["ignore", "ignore", "pipe"],
    });
    const kill = () => child.kill("SIGKILL");
    process.once("exit", kill);
    child.once("exit", () => process.off("exit", kill));
    this.#process = child;
    this.log = "";
    await new Promise<void>((resolve, reject) => {
      child.once("exit", () => reject(new Error(`nats-server exited:\n${this.log}`)));
      child.stderr.on("data", (chunk) => {
        this.log = (this.log + chunk).slice(-10_000);
        if (this.log.includes("Server is ready")) resolve();
      });
    });
  }

  async stop(how: "clean" | "kill") {
    const child = this.#process;
    this.#process = undefined;
    if (!child || child.exitCode !== null || child.signalCode !== null) return;
    child.kill(how === "kill" ? "SIGKILL" : "SIGINT");
    await once(child, "exit");
  }

  async dispose() {
    await this.stop("kill");
    rmSync(this.#folder, { recursive: true, force: true });
  }
}

/** Three servers named n0 to n2. They tell clients no addresses, so that a client behind a proxy stays behind it. */
export async function launchNatsCluster() {
  const ports = [await freePort(), await freePort(), await freePort()];
  const routes = ports.map((port) => `"nats://127.0.0.1:${port}"`);
  const configOf = (port: number, index: number) =>
    `server_name: n${index}\ncluster { name: test, listen: "127.0.0.1:${port}", no_advertise: true, routes: [${routes}] }`;
  return Promise.all(ports.map((port, index) => NatsServer.launch(configOf(port, index))));
}
