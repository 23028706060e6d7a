interface Versioned {
  readonly event: { readonly version: number | undefined };
}

function indexOfLowest(jobs: readonly Versioned[], below: number): number {
  let index = -1;
  let lowest = below;
  jobs.forEach(({ event: { version } }, at) => {
    if (version !== undefined && version < lowest) [index, lowest] = [at, version];
  });
  return index;
}

/** The jobs of one key. Only the first may run, with those right behind it if it leads a batch. */
export class Lane<Job extends Versioned> {
  readonly key: string;
  jobs: Job[] = [];
  /** Early versions, which have stepped aside for the rest. */
  early: Job[] | undefined = undefined;

  constructor(key: string) {
    this.key = key;
  }

  get size(): number {
    return this.jobs.length + (this.early?.length ?? 0);
  }

  get all(): Job[] {
    return [...this.jobs, ...(this.early ?? [])];
  }

  get lowestEarly(): Job | undefined {
    return this.early?.[indexOfLowest(this.early, Infinity)];
  }

  /** The lowest version in line, if that is below the first job's. */
  get lowerThanFirst(): Job | undefined {
    const version = this.jobs[0]?.event.version;
    return version === undefined ? undefined : this.jobs[indexOfLowest(this.jobs, version)];
  }

  moveToFront(job: Job): void {
    this.remove(job);
    this.jobs.unshift(job);
  }

  setAside(job: Job): void {
    this.remove(job);
    this.early ??= [];
    this.early.push(job);
  }

  removeAll(jobs: readonly Job[]): void {
    const gone = new Set(jobs);
    this.jobs = this.jobs.filter((job) => !gone.has(job));
    this.early &&= this.early.filter((job) => !gone.has(job));
  }

  remove(job: Job): void {
    if (this.jobs[0] === job) {
      this.jobs.shift();
      return;
    }
    const list = this.early?.includes(job) ? this.early : this.jobs;
    list.splice(list.indexOf(job), 1);
  }
}
