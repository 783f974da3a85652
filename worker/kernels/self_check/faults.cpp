#include "self_check/faults.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

#include <atomic>
#include <cfenv>
#include <mutex>

namespace paddock {
namespace {

constexpr int kFaults[] = {SIGILL, SIGSEGV, SIGBUS, SIGFPE};

// Handlers belong to the whole process, so one thread at a time catches.
std::mutex turn;
std::atomic<pthread_t> catcher;
std::atomic<int> caught;
sigjmp_buf landing;
struct sigaction previous[NSIG];

void on_fault(int signal, siginfo_t* info, void* context) {
  if (pthread_equal(pthread_self(), catcher)) {
    caught = signal;
    siglongjmp(landing, 1);
  }
  const struct sigaction& theirs = previous[signal];
  if (theirs.sa_handler == SIG_DFL || theirs.sa_handler == SIG_IGN) {
    sigaction(signal, &theirs, nullptr);
    raise(signal);
  } else if (theirs.sa_flags & SA_SIGINFO) {
    theirs.sa_sigaction(signal, info, context);
  } else {
    theirs.sa_handler(signal);
  }
}

struct Handlers {
  Handlers() {
    struct sigaction ours = {};
    ours.sa_sigaction = on_fault;
    ours.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigset_t faults;
    sigemptyset(&faults);
    for (int signal : kFaults) {
      sigaction(signal, nullptr, &previous[signal]);
      sigaction(signal, &ours, nullptr);
      sigaddset(&faults, signal);
    }
    // A fault that is blocked kills the process, whatever its handler.
    pthread_sigmask(SIG_UNBLOCK, &faults, &mask);
    std::fegetenv(&float_mode);
  }

  ~Handlers() {
    std::fesetenv(&float_mode);  // a handler starts in the default mode, and a jump keeps that
    pthread_sigmask(SIG_SETMASK, &mask, nullptr);
    for (int signal : kFaults) sigaction(signal, &previous[signal], nullptr);
  }

  sigset_t mask;
  std::fenv_t float_mode;
};

}  // namespace

int catch_fault(const std::function<void()>& body) {
  const std::lock_guard lock(turn);
  catcher = pthread_self();
  caught = 0;
  const Handlers handlers;
  if (!sigsetjmp(landing, 0)) body();
  return caught;
}

}  // namespace paddock
