import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { Redis } from "ioredis";
import { range, until } from "../../src/testing/conformance/rig.ts";
import { findProgram, freePort } from "./programs.ts";

export const redisPath = process.env.REDIS_SERVER ?? findProgram("redis-server");

const DURABLE = ['save ""', "appendonly yes", "repl-diskless-sync-delay 0"];

/** A `redis-server` on loopback, in a folder of its own. */
export class RedisServer implements AsyncDisposable {
  readonly port: number;
  readonly url: string;
  readonly #folder = mkdtempSync(join(tmpdir(), "lanebus-redis-"));
  readonly #flags: string[];
  #process: ChildProcess | undefined;

  private constructor(port: number, flags: string[]) {
    this.port = port;
    this.url = `redis://127.0.0.1:${port}`;
    this.#flags = flags;
  }

  /** `config` is lines for its configuration file. */
  static async launch(config: string[] = [], role: "server" | "sentinel" = "server") {
    const server = new RedisServer(await freePort(), role === "sentinel" ? ["--sentinel"] : []);
    const lines = ["bind 127.0.0.1", `port ${server.port}`, ...(role === "server" ? DURABLE : []), ...config];
    writeFileSync(join(server.#folder, "redis.conf"), `${lines.join("\n")}\n`);
    await server.start();
    return server;
  }

  /** One command, on a connection of its own. */
  async call<Reply = string>(command: string, ...args: (string | number | Buffer)[]) {
    const client = new Redis(this.port, "127.0.0.1", { protocol: 2, retryStrategy: null, enableReadyCheck: false });
    client.on("error", () => {});
    return (await client.call(command, args).finally(() => client.disconnect())) as Reply;
  }

  async start() {
    const child = spawn(redisPath as string, [join(this.#folder, "redis.conf"), ...this.#flags], {
      cwd: this.#folder,
      stdio: ["ignore", "pipe", "inherit"],
    });
    const kill = () => child.kill("SIGKILL");
    process.once("exit", kill);
    child.once("exit", () => process.off("exit", kill));
    this.#process = child;
    let log = "";
    await new Promise<void>((resolve, reject) => {
      child.once("exit", () => reject(new Error(`redis-server exited:\n${log}`)));
      child.stdout.on("data", (chunk) => {
        log = (log + chunk).slice(-10_000);
        if (/Ready to accept|\+monitor/.test(log)) resolve();
      });
    });
  }

  signal(signal: "SIGSTOP" | "SIGCONT") {
    this.#process?.kill(signal);
  }

  async stop(how: "clean" | "kill") {
    const child = this.#process;
    this.#process = undefined;
    if (!child || child.exitCode !== null || child.signalCode !== null) return;
    child.kill(how === "kill" ? "SIGKILL" : "SIGTERM");
    await once(child, "exit");
  }

  [Symbol.asyncDispose]() {
    return this.dispose();
  }

  async dispose() {
    await this.stop("kill");
    rmSync(this.#folder, { recursive: true, force: true, maxRetries: 3 });
  }
}

/** A master named "main", its replicas, and their sentinels. */
export class SentinelGroup implements AsyncDisposable {
  readonly servers: RedisServer[] = [];
  readonly sentinels: RedisServer[] = [];

  static async launch({ replicas, sentinels, downAfter }: Record<"replicas" | "sentinels" | "downAfter", number>) {
    const group = new SentinelGroup();
    const master = await RedisServer.launch();
    const follow = () => RedisServer.launch([`replicaof 127.0.0.1 ${master.port}`]);
    group.servers.push(master, ...(await Promise.all(range(replicas).map(follow))));
    // A sentinel asks the master for its replicas at once, and then only every ten seconds.
    await until(() => group.#hasReplicas(master));
    const config = [
      `sentinel monitor main 127.0.0.1 ${master.port} ${Math.floor(sentinels / 2) + 1}`,
      `sentinel down-after-milliseconds main ${downAfter}`,
      "sentinel failover-timeout main 3000",
    ];
    group.sentinels.push(...(await Promise.all(range(sentinels).map(() => RedisServer.launch(config, "sentinel")))));
    await until(() => group.isWhole());
    return group;
  }

  get url() {
    return `redis://${this.sentinels.map(({ port }) => `127.0.0.1:${port}`)}?sentinel=main`;
  }

  async master() {
    const [, port] = await this.sentinels[0].call<string[]>("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main");
    return this.servers.find((server) => server.port === Number(port)) as RedisServer;
  }

  /** Whether every other server follows the master, and every sentinel knows them and its peers. */
  async isWhole() {
    const master = await this.master();
    const counts = `:${master.port},slaves=${this.servers.length - 1},sentinels=${this.sentinels.length}`;
    const infos = await Promise.all(this.sentinels.map((sentinel) => sentinel.call("INFO", "sentinel")));
    return infos.every((info) => info.includes(counts)) && this.#hasReplicas(master);
  }

  async [Symbol.asyncDispose]() {
    await Promise.all([...this.sentinels, ...this.servers].map((server) => server.dispose()));
  }

  async #hasReplicas(master: RedisServer) {
    const info = await master.call("INFO", "replication").catch(() => "");
    return info.split("state=online").length === this.servers.length;
  }
}
