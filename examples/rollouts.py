"""Set up once, then run many rollouts, each in a clean copy.

python examples/rollouts.py [COUNT]
"""

import asyncio
import sys
import uuid

from sandlease import AsyncPool, AsyncSandbox, AsyncSnapshot

SETUP = "mkdir task && echo 'print(6 * 7)' > task/solve.py && touch task/visitors"


async def rollout(pool: AsyncPool, number: int) -> bool:
    async with pool.claim(env={"ROLLOUT": str(number)}) as box:
        result = await box.run("echo $ROLLOUT >> task/visitors; cat task/visitors task/solve.py")
    return result.stdout == f"{number}\nprint(6 * 7)\n"


async def main(count: int) -> None:
    name = f"rollouts-{uuid.uuid4().hex[:8]}"
    async with AsyncSandbox.ephemeral(setup=SETUP) as box:
        await box.snapshot(name)
    try:
        # The ttl drains the pool even if this program is killed.
        pool = await AsyncPool.apply(name, snapshot=name, size=8, max_size=16, ttl="1h")
        try:
            clean = await asyncio.gather(*(rollout(pool, number) for number in range(count)))
        finally:
            await pool.delete(force=True)
    finally:
        await AsyncSnapshot.delete(name)
    print(f"{sum(clean)} of {count} rollouts saw only their own writes")


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if len(sys.argv) > 1 else 200))
